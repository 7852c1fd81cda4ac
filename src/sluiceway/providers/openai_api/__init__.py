"""OpenAI's two APIs, as OpenAI and the servers that imitate it speak them."""
