"""The KV cache's bookkeeping: blocks, the prefix tree and eviction. It touches no tensors."""
