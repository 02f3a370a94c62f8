"""Each way of recording a module. From a module and inputs, a recorder makes a callable and its graph as text."""

import io

import pytest
import torch
from torch.utils._pytree import tree_leaves


def _reloaded(scripted):
    """Saving refuses any call of Python."""
    file = io.BytesIO()
    torch.jit.save(scripted, file)
    file.seek(0)
    loaded = torch.jit.load(file)
    return loaded, str(loaded.inlined_graph)


def jit():
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    return torch.jit


def trace(module, inputs):
    return _reloaded(jit().trace(module, inputs, check_trace=False))


def script(module, inputs):
    return _reloaded(jit().script(module))


def _any_size(inputs):
    """All but the axes that `check_recording` found to be fixed."""
    axes = (getattr(input, "changing_axes", range(input.dim())) for input in inputs)
    return tuple(dict.fromkeys(changing, torch.export.Dim.AUTO) for changing in axes)


def export(module, inputs, strict=False):
    shapes = torch.export.ShapesCollection()
    for input, sizes in zip(inputs, _any_size(inputs), strict=True):
        shapes[input] = sizes
    program = torch.export.export(module, inputs, dynamic_shapes=shapes, strict=strict)
    return program.module(), str(program.graph)


def strict_export(module, inputs):
    return export(module, inputs, strict=True)


def fx(module, inputs):
    """As a child, since torch.fx takes a root's optional arguments for given."""
    parent = type("Parent", (torch.nn.Module,), {"forward": _FORWARDS[len(inputs)]})()
    parent.child = module
    traced = torch.fx.symbolic_trace(parent)
    return traced, traced.code


_FORWARDS = {
    1: lambda self, a: self.child(a),
    2: lambda self, a, b: self.child(a, b),
    3: lambda self, a, b, c: self.child(a, b, c),
    4: lambda self, a, b, c, d: self.child(a, b, c, d),
}


def _in_onnxruntime(model, device):
    session = pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString())

    def run(*inputs):
        feed = {entry.name: inputs[int(entry.name[1:])].detach().cpu().numpy() for entry in session.get_inputs()}
        return [torch.from_numpy(out).to(device) for out in session.run(None, feed)]

    return run, " ".join(f"{node.domain}::{node.op_type}" for node in model.graph.node)


def older_onnx(module, inputs):
    onnx, file, names = pytest.importorskip("onnx"), io.BytesIO(), [f"x{index}" for index in range(len(inputs))]
    axes = {name: {d: f"{name}_{d}" for d in range(input.dim())} for name, input in zip(names, inputs, strict=True)}
    torch.onnx.export(module, inputs, file, dynamo=False, opset_version=18, input_names=names, dynamic_axes=axes)
    return _in_onnxruntime(onnx.load_from_string(file.getvalue()), inputs[0].device)


def newer_onnx(module, inputs):
    pytest.importorskip("onnxscript")
    names = [f"x{index}" for index in range(len(inputs))]
    program = torch.onnx.export(module, inputs, input_names=names, dynamic_shapes=_any_size(inputs), verbose=False)
    return _in_onnxruntime(program.model_proto, inputs[0].device)


def outputs(result):
    return [leaf for leaf in tree_leaves(result) if leaf is not None]


def check_recording(recorder, module, inputs_of):
    """Records at one batch size and runs at another. Returns the graph."""
    examples, inputs = inputs_of(3), inputs_of(5)
    for example, input in zip(examples, inputs, strict=True):
        example.changing_axes = [axis for axis in range(input.dim()) if example.size(axis) != input.size(axis)]
    recorded, graph = recorder(module, examples)
    torch.testing.assert_close(outputs(recorded(*inputs)), outputs(module(*inputs)), rtol=2e-4, atol=2e-4)
    assert "torchweld::" not in graph and "ops.torchweld" not in graph
    return graph
