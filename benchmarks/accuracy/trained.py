"""All that the accuracy tables need trained or synthesised: each is one command, run on one thread and then kept."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common.real import real_volumes
from bigcount.networks.model import load_model

#: The volume whose look each set of synthetic test volumes has, by its number of nuclei.
PAINTED_AFTER = {256: "celegans-embryo-t150", 64: "ovule-1135"}
DIAMETER = 14
ADAPTED_TO = ["bbbc050-train-emb07-t501", "cellos-hoechst-d4-39", PAINTED_AFTER[64]]


@dataclass(frozen=True)
class Work:
    folder: Path

    def painter(self, nuclei: int, spatial_weight: int = 10) -> Path:
        volume = real_volumes()[PAINTED_AFTER[nuclei]].arguments
        options = ["--size", "small", "--steps", 3000, "--spatial-weight", spatial_weight]
        return self._made(f"painter-{nuclei}-spatial-{spatial_weight}", "train", "spcyclegan", *volume, *options)

    def test_volumes(self, nuclei: int) -> Path:
        options = ["--shape", "64,128,128", "--diameter", DIAMETER, "--nuclei", nuclei, "--seed", 1]
        return self._made(f"test-{nuclei}", "synth", "--spcyclegan", self.painter(nuclei), *options)

    def paper_counter(self) -> Path:
        pairs = self._made("paper-pairs", "synth", "--spcyclegan", self.painter(256))
        return self._made("paper.safetensors", "train", "counter", "--preset", "paper", "--pairs", pairs)

    def short_counter(self, *, adversarial: bool) -> Path:
        name, options = ("adversarial", []) if adversarial else ("no-adversarial", ["--adversarial-weight", 0])
        return self._made(f"{name}.safetensors", "train", "counter", "--steps", 1200, *options)

    def adapted(self, name: str) -> Path:
        start = load_model().sha256[:8]
        return self._made(f"{start}-adapted-to-{name}", "adapt", *real_volumes()[name].arguments, "--minutes", 4)

    def _made(self, name: str, *arguments: object) -> Path:
        out = self.folder / name
        if not out.exists():
            command = [sys.executable, "-m", "bigcount_cli", *map(str, arguments), "--device", "cpu", "-o", out]
            one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            subprocess.run(command, env=os.environ | one_thread, stdout=sys.stderr, check=True)
        return out
