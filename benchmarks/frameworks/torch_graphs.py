"""PyTorch at its best on a GPU: compiled, under autocast, with the whole step as one CUDA graph."""

import torch

from . import torch_side

torch.backends.cudnn.benchmark = True
WARM_UP_STEPS = 3  # which compile, let cuDNN pick its kernels, and make the optimiser's state


def network_step(sizes, device="cuda"):
    network, optimizer, loss = torch_side.network_parts(
        sizes, "inductor", True, device, capturable=True
    )
    first_state = {name: x.clone() for name, x in network.state_dict().items()}

    def step():
        optimizer.zero_grad()
        (value := loss()).backward()
        optimizer.step()
        return value.detach()

    # Capture needs a stream of its own, and autograd remembers the stream of the first steps.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_STEPS):
            step()
    with torch.cuda.graph(graph, stream=stream):
        value = step()
    torch.cuda.synchronize()

    # Back to the start, in the memory that the graph uses, so that the losses can be compared.
    network.load_state_dict(first_state)
    for state in optimizer.state.values():
        for moment in state.values():
            moment.zero_()

    def replay(_used_by_the_graph=(network, optimizer, loss)):
        graph.replay()
        return value.item()

    return replay
