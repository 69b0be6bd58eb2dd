"""What happens to one Dynamo graph: trace, candidate, check, splice, and hand over to Inductor."""
