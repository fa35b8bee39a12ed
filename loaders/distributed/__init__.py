"""The pass across the ranks of torch.distributed: broadcast, shard and gather."""
