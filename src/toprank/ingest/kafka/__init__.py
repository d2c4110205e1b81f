"""Kafka, or Redpanda, as the durable buffer in front of the writer."""
