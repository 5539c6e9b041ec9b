"""The OpenAI API of a language model: its requests, routes, responses and tool calls."""
