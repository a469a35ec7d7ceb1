"""The OpenAI Chat Completions and Responses schemas, and a client for them."""
