"""Field mapping, parsing, validation and version resolution of input records, shared by Kafka and file input."""
