"""Actors: the processes that run a policy in environments and send the episodes to replay."""
