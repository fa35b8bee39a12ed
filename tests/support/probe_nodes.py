"""Nodes that the tests install beside the pack, to reach inside a running ComfyUI."""

import gc
import os
import sys
import threading
import time

import psutil


class DeepClone:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):  # noqa: N802
        return {"required": {"model": ("MODEL",), "how": (["deepcopy", "multigpu"],)}}

    def run(self, model, how):
        clone = model.clone(force_deepcopy=True) if how == "deepcopy" else model.deepclone_multigpu()
        assert clone.model is not model.model
        return (clone,)


class Census:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):  # noqa: N802
        return {"required": {"nonce": ("FLOAT", {"max": 1e18})}}

    def run(self, nonce):
        import torch

        gc.collect()
        tensors = [item for item in gc.get_objects() if type(item) in (torch.Tensor, torch.nn.Parameter)]
        counts = {
            "threads": threading.active_count(),
            "tensors": len(tensors),
            "files": len(psutil.Process().memory_maps(False)),
        }
        return {"ui": {"census": [counts]}}


class Stall:
    """Holds a job inside one of a model's blocks, or inside the merge of one weight, until it is cancelled."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):  # noqa: N802
        return {"required": {"model": ("MODEL",), "flag": ("STRING",), "where": (["block", "merge"],)}}

    def run(self, model, flag, where):
        import comfy.model_management
        import torch

        def stall(value):
            if not os.path.exists(flag):
                open(flag, "w").close()
                while not comfy.model_management.processing_interrupted():
                    time.sleep(0.01)
            return value

        model = model.clone()
        if where == "merge":
            key = "diffusion_model.blocks.1.self_attn.q.weight"
            model.add_patches({(key, None, stall): (torch.zeros(model.model.state_dict()[key].shape),)})
        else:
            model.model_options["transformer_options"]["optimized_attention_override"] = lambda f, *a, **k: stall(
                f(*a, **k)
            )
        return (model,)


class Flatten:
    """Makes one tensor of a latent with video and audio, which SaveLatent cannot write."""

    RETURN_TYPES = ("LATENT",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):  # noqa: N802
        return {"required": {"samples": ("LATENT",)}}

    def run(self, samples):
        import torch

        card = getattr(sys.modules.get("support.simulated_gpu"), "card", None)
        assert not (card and card.races), card.races[0]
        latent = samples["samples"]
        return (
            {"samples": torch.cat([part.flatten() for part in (latent.unbind() if latent.is_nested else [latent])])},
        )


class ConditioningAsLatent:
    """So that SaveLatent can write it."""

    RETURN_TYPES = ("LATENT",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):  # noqa: N802
        return {"required": {"conditioning": ("CONDITIONING",)}}

    def run(self, conditioning):
        return ({"samples": conditioning[0][0]},)


class ProbeWait:
    """Keeps the queue busy."""

    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):  # noqa: N802
        return {"required": {"seconds": ("FLOAT",)}}

    def run(self, seconds):
        time.sleep(seconds)
        return {}


class EndWorker:
    """Ends the thread that runs the jobs: ComfyUI catches only an Exception."""

    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):  # noqa: N802
        return {}

    def run(self):
        raise BaseException("EndWorker")


NODE_CLASS_MAPPINGS = {
    node.__name__: node for node in (DeepClone, Census, Stall, Flatten, ConditioningAsLatent, ProbeWait, EndWorker)
}
