"""Plan on lengths, then load: the sizes of samples, the cache of tokens, packed rows, buckets and mixes."""
