"""Score ingestion from sources other than the API: Kafka and files."""
