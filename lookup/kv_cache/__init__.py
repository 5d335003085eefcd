"""The bookkeeping of the KV cache: allocators, the prefix cache, sliding windows and recurrent states."""
