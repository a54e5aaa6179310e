"""Files of token ids, read in place: flat ones, and Megatron's pairs."""
