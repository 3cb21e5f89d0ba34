"""Development tools: a local Kafka broker, and the demo that runs on it."""
