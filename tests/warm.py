"""What the server that forks the tests' ranks imports, so that each rank need not. That takes a rank 3 s."""

import gc

import numpy as np
import numpy.ma
import torch

import engines.sdk  # noqa: F401

# Ranks inherit these, so a test draws the same numbers in every run.
torch.manual_seed(0)
np.random.seed(0)

# With a CUDA build these may start CUDA, which a forked rank could then not use.
if torch.version.cuda is None:
    import peft  # noqa: F401
    import torch.distributed.checkpoint.state_dict
    import torch.distributed.pipelining
    from transformers import GPT2LMHeadModel, LlamaForCausalLM, Trainer  # noqa: F401

# A rank's collector would otherwise visit all these objects, and so copy the pages that they are on.
gc.freeze()
