"""The fault campaign on a cluster: two workers and an API server that share PostgreSQL and an S3 store."""
