"""Stage 3, on FSDP2, where a block's weights are gathered only while it runs."""
