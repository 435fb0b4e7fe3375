"""The caches of other tools, which cacheapp reads and never changes. One module and one line here for each."""

from cacheapp.formats.tools import ag2, dspy, inspect_ai, langchain, litellm, promptfoo

TOOLS = {
    tool.name: tool
    for tool in (
        dspy.TOOL,
        litellm.TOOL,
        ag2.TOOL,
        langchain.TOOL,
        inspect_ai.TOOL,
        promptfoo.TOOL,
    )
}
