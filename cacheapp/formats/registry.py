"""Every format that cacheapp reads, by name. A program that only uses its own cache never imports this."""

from cacheapp.formats import harnessr
from cacheapp.formats.interface import Format
from cacheapp.formats.tools import ag2, dspy, inspect_ai, langchain, litellm, promptfoo

FORMATS: dict[str, Format] = {
    module.FORMAT.name: module.FORMAT for module in (harnessr, dspy, litellm, ag2, langchain, inspect_ai, promptfoo)
}
KNOWN = f"cacheapp reads the caches of {', '.join(each.title for each in FORMATS.values())}."
