"""Kafka client layer: connection config, authentication, topic provisioning, the admin client and the producer."""
