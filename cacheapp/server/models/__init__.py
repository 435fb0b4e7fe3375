"""The database: registrations, tokens and counters, and an index that can be rebuilt from the files."""

from cacheapp.server.models.access import (
    EndedSignIn,
    LogLine,
    SharedSecret,
    SignInLink,
    Token,
    TokenCache,
    Upstream,
    UpstreamCache,
)
from cacheapp.server.models.caches import (
    AcceptedFinding,
    Audit,
    CountedKeys,
    Counters,
    Job,
    PinnedRun,
    RecordedStep,
    RegisteredCache,
    SetAsideFile,
)
from cacheapp.server.models.index import Group, IndexedCall, IndexedEntry, IndexedRun, SharedPrompt
from cacheapp.server.models.stats import Activity, ModelPrice, SavedTokens, ShelvedUse, Traffic, UsageRun

__all__ = [
    "AcceptedFinding",
    "Activity",
    "Audit",
    "CountedKeys",
    "Counters",
    "EndedSignIn",
    "Group",
    "IndexedCall",
    "IndexedEntry",
    "IndexedRun",
    "Job",
    "LogLine",
    "ModelPrice",
    "PinnedRun",
    "RecordedStep",
    "RegisteredCache",
    "SavedTokens",
    "SetAsideFile",
    "SharedPrompt",
    "SharedSecret",
    "ShelvedUse",
    "SignInLink",
    "Token",
    "TokenCache",
    "Traffic",
    "Upstream",
    "UpstreamCache",
    "UsageRun",
]
