"""What happens to one Dynamo graph: trace, match, check, splice, and hand over to Inductor."""
