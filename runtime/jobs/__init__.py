"""Jobs as JetStream keeps them: a stream for each tenant that has any, and one queue for all."""
