"""Real DistributedDataParallel: a thread for each rank, joined by gloo on the loopback device."""

import copy
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# Freeing a group joins its threads while holding the GIL, which deadlocks if one is still busy.
_KEPT_ALIVE = []


def trained_by_ddp(module, batches, make_optimizer, **settings):
    """`batches[step][rank]` are inputs. Gives each rank's module, losses and buckets' names."""
    ranks, store = len(batches[0]), dist.HashStore()
    settings["forward_sync_buffers"] = False

    def train(rank):
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=120)
        group, kind = dist.ProcessGroup(store, rank, ranks), dist.ProcessGroup.BackendType.GLOO
        group._set_default_backend(kind)
        backend = dist.ProcessGroupGloo(store, rank, ranks, options)
        group._register_backend(next(module.parameters()).device, kind, backend)
        own = copy.deepcopy(module)
        ddp = DistributedDataParallel(own, process_group=group, **settings)
        _KEPT_ALIVE.append((ddp, group, backend))
        optimizer, losses = make_optimizer(own.parameters()), []
        for step in batches:
            optimizer.zero_grad()
            output = ddp(*step[rank])
            loss = output[0] if isinstance(output, tuple) else output
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        names = {id(parameter): name for name, parameter in own.named_parameters()}
        buckets = ddp.reducer._get_zeros_like_grad_buckets()
        return own, losses, [[names[id(p)] for p in bucket.parameters()] for bucket in buckets]

    with ThreadPoolExecutor(ranks) as pool:
        results = list(pool.map(train, range(ranks)))
    # Threads that leave a forward pass out of order leave this set, and torch.compile reads it.
    DistributedDataParallel._active_ddp_module = None
    return results
