"""One encoder block of BERT-base, as the MODEL `bert_block.py:block`."""

import torch

from npucc.tools.workloads.models.transformer import EncoderLayer


def block(batch=1, seq=512):
    layer = EncoderLayer(768, 12, norm_first=False, eps=1e-12)
    return layer.eval(), (torch.randn(batch, seq, 768),)
