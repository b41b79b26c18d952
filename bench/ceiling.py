"""The least time that this machine needs for a pass, from its operations and its bytes."""

import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf


@dataclass(frozen=True)
class Peaks:
    """Each is for one second. A multiplication and its addition are two operations."""

    floats: float
    integers: float
    bytes: float


def measure(threads: int) -> Peaks:
    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(__file__).with_name("peaks.c"), Path(folder) / "peaks"
        subprocess.run(
            ["cc", "-O2", "-march=native", "-fopenmp", source, "-o", program], check=True
        )
        return Peaks(*map(float, subprocess.check_output([program, str(threads)]).split()))


class Ceiling:
    def __init__(self, model: Path, peaks: Peaks) -> None:
        reader = gguf.GGUFReader(model)
        architecture = reader.fields["general.architecture"].contents()
        self.peaks = peaks
        self.weight_bytes = sum(int(tensor.n_bytes) for tensor in reader.tensors)
        # Seconds of arithmetic: for each token, each token that gives logits, and each key it sees.
        self.token = self.output = self.key = 0.0
        # What a sequence keeps: in all, and for each token.
        self.state_bytes = self.key_bytes = 0
        last = f"blk.{reader.fields[f'{architecture}.block_count'].contents() - 1}.ffn"
        for tensor in reader.tensors:
            if len(tensor.shape) != 2 or tensor.tensor_type == gguf.GGMLQuantizationType.F32:
                continue
            columns, rows = map(int, tensor.shape)
            is_float = tensor.tensor_type == gguf.GGMLQuantizationType.F16
            seconds = 2 * columns * rows / (peaks.floats if is_float else peaks.integers)
            # The embeddings of these models are their output matrix too.
            if tensor.name.startswith(("token_embd", last)):
                self.output += seconds
            else:
                self.token += seconds
            if "attn_q" in tensor.name:
                self.key += 4 * rows / peaks.floats
            elif "attn_k" in tensor.name:
                self.key_bytes += 4 * rows
            elif "ssm_out" in tensor.name:
                state = columns * reader.fields[f"{architecture}.ssm.state_size"].contents()
                self.token += 4 * state / peaks.floats
                self.state_bytes += 4 * state

    def seconds(self, known: int, new: int, sequences: int = 1) -> float:
        """For `new` tokens after `known` in each sequence, if computing and reading overlap."""
        computing = self.output + new * (self.token + (known + new / 2) * self.key)
        reading = self.weight_bytes + sequences * (self.state_bytes + known * self.key_bytes)
        return max(sequences * computing, reading / self.peaks.bytes)
