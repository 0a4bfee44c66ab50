"""What one request, and all the waiting ones, may hold. Saved folders carry a copy."""

from ..tasks import truncation

MAX_BODY_BYTES = 32_000_000
MAX_WAITING = 1024  # tensor requests or images; further ones are told to come back later
MAX_TEXTS = 64  # in a request whose reply may hold a vector for every token
MAX_CHARACTERS = 20_000  # in a text, for a folder with no task

# A task's reply is small, and OpenAI clients send long lists: LangChain's hold 1,000 texts.
MAX_TASK_TEXTS = 2048  # in a request
MAX_TASK_WAITING = 8 * MAX_TASK_TEXTS
MAX_TASK_CHARACTERS = truncation.MAX_CHARACTERS  # in a text, even one that is to be truncated
MAX_REQUEST_CHARACTERS = MAX_BODY_BYTES  # a reranker's query counts once for each document
