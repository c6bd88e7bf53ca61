"""What to tell a user whose MODEL is a file or an id that npucc does not read as a model."""

import os
import re
from pathlib import Path

READ = (
    "a name from `npucc list models`, FILE.py:FUNCTION, MODULE:FUNCTION, hf:ID, or a .pt2, .mlir "
    "or .csv file"
)
_FROM_PYTORCH = f"npucc compiles PyTorch models. Give {READ}."
_WEIGHTS = (
    "Build the module and load them in a function, and give FILE.py:FUNCTION; or give hf:FOLDER, "
    "if a config.json lies beside them."
)
_OTHER_FORMATS = {
    "ONNX": (".onnx", ".ort"),
    "TensorFlow Lite": (".tflite", ".lite"),
    "TensorFlow's format": (".pb", ".pbtxt"),
    "Keras's format": (".keras", ".h5", ".hdf5"),
    "GGUF": (".gguf", ".ggml"),
    "Core ML": (".mlmodel", ".mlpackage"),
    "TensorRT's format": (".engine", ".plan", ".trt"),
    "Caffe's format": (".caffemodel", ".prototxt"),
    "ExecuTorch's format": (".pte",),
    "TorchScript": (".torchscript", ".ptl", ".jit"),
}
_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".pkl", ".npz")
_HUB_ID = re.compile(r"(?:https?://(?:www\.)?huggingface\.co/)?([\w-]+/[\w.-]+)/?")


def explain_unread(spec: str) -> str | None:
    """Say what `spec` seems to be and what to give in its place, or None if that is not known."""
    path = Path(spec)
    suffix = path.suffix.lower()
    for name, suffixes in _OTHER_FORMATS.items():
        if suffix in suffixes:
            return f"{spec}: {name} is not read. {_FROM_PYTORCH}"
    if suffix in _CHECKPOINTS:
        return f"{spec}: checkpoints of weights, pickles and TorchScript are not read. {_WEIGHTS}"
    if suffix == ".npu":
        return f"{spec} is a compiled binary. Time it with `npucc sim {spec}`."
    if suffix == ".s":
        return f"{spec} is assembly. Make it a binary with `npucc as`, for `npucc sim`."
    if suffix in (".yaml", ".yml", ".cfg"):
        return f"{spec} is not a model. If it describes a chip, give it after -c; MODEL is {READ}."
    if suffix in (".xlsx", ".xls", ".ods"):
        return f"{spec}: spreadsheets are not read. Save the table of layers as a .csv file."
    folder = path.parent if path.name == "config.json" else path
    if os.path.isfile(folder / "config.json") and spec:
        return f"{spec} belongs to a Hugging Face model. Give it as hf:{folder}."
    is_path = suffix[1:].isalpha() or os.path.exists(spec.partition("/")[0])
    if (hub_id := _HUB_ID.fullmatch(spec)) and not is_path:
        return f"Unknown model '{spec}'. For a model on the Hugging Face hub, give hf:{hub_id[1]}."
    return None
