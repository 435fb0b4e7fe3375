"""How much of a stranger's data we are willing to read."""

MIB = 1024 * 1024

MAX_BYTES = 160 * MIB
"""One entry, unpacked, or one request body. OpenAI's 2,048 embeddings of 3,072 numbers are 135 MiB of JSON."""

MAX_VALUES = 2_000_000
"""In RDS or a pickle."""
MAX_JSON_WEIGHT = 16_000_000
"""A number weighs 1, a string 3, and a list or an object 5: about what each takes in memory, in units of 32 bytes."""
MAX_INTEGER = 2**31 - 1
"""R's largest integer, which bounds token counts."""
MAX_RDS_DEPTH = 16
MAX_JSON_DEPTH = 64

MAX_ARCHIVE_BYTES = 4096 * MIB
MAX_ARCHIVE_FILES, MAX_ARCHIVE_FOLDERS = 2_000_000, 50_000

MAX_BATCH = 1_000
"""Keys in one batch look-up, and entries in one page of a REST listing."""
MAX_LISTED = 20_000
"""Keys in one question about which of them a cache holds."""

BYTES_LIMIT = f"the limit of {MAX_BYTES // MIB} MiB"
VALUES_LIMIT = f"the limit of {MAX_VALUES:,} values"
JSON_LIMIT = f"the limit of {MAX_JSON_WEIGHT:,} values of JSON, a list or an object counting as five"
