"""Train a counter from the simulator, with checkpoints."""

from dataclasses import asdict
from pathlib import Path

from torch.utils.data import DataLoader
from tqdm import tqdm

from bigcount.backend import choose_device
from bigcount.errors import BigcountError
from bigcount.io.atomic import require_writable
from bigcount.networks.weights import Settings, read_tensors, save_model, write_tensors
from bigcount.training.gan import CountingGan
from bigcount.training.patches import Batches
from bigcount.training.recipe import Recipe


def train_counter(
    out: str | Path,
    recipe: Recipe = Recipe(),
    *,
    settings: Settings = Settings(),
    device: str = "auto",
    workers: int = 0,
    checkpoint_every: int = 100,
    progress: bool = False,
) -> None:
    """Train the counting GAN and write its generator to ``out``.

    The run keeps a checkpoint beside ``out``. Called again after an interruption, it goes on from there and
    ends with the weights that an unbroken run gives.

    Parameters
    ----------
    workers
        Processes that simulate patches; with 0 this one does. It does not change the result.
    """
    out = Path(out)
    if out.exists():
        raise BigcountError(f"{out} already exists; remove it or choose another name with -o.")
    require_writable(out)
    gan = CountingGan(settings, recipe, choose_device(device))
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    run = {"recipe": asdict(recipe), "settings": asdict(settings)}
    done = 0
    if checkpoint.exists():
        tensors, header = read_tensors(checkpoint, "checkpoint")
        if header["run"] != run:
            raise BigcountError(f"{checkpoint} is from a run with other options; repeat those, or remove it.")
        gan.restore(tensors)
        done = header["steps_done"]

    out.parent.mkdir(parents=True, exist_ok=True)
    batches = Batches(recipe.seed, recipe.batch, recipe.side, settings.diameter)
    loader = DataLoader(batches, batch_size=None, sampler=range(done, recipe.steps), num_workers=workers)
    with tqdm(total=recipe.steps, initial=done, desc="Training", unit="step", disable=not progress) as bar:
        for index, (images, truth) in enumerate(loader, done):
            bar.set_postfix(gan.step(index, images, truth), refresh=False)
            bar.update()
            if (index + 1) % checkpoint_every == 0:
                write_tensors(checkpoint, "checkpoint", gan.tensors(), {"run": run, "steps_done": index + 1})
    save_model(out, gan.generator, settings, asdict(recipe))
    checkpoint.unlink(missing_ok=True)
