"""The settings that `quick` adds to DreamerV3's. At their defaults, each is off."""

from typing import Any, Literal

from workbench.checks import Count, Index, NonNegative, Positive, Share
from workbench.models.dreamer.settings import DreamerSettings, widths
from workbench.models.standardising import StandardisingSettings
from workbench.settings import Several, setting

ImageNet = Literal["conv", "dense", "lines"]


class QuickSettings(StandardisingSettings, DreamerSettings):
    balance: bool = setting(False, "With gain, weights a key by the root of its size, and scales one-hots.", fixed=True)
    reward_gain: Positive | None = setting(
        None, "Standardises rewards and values, and weights rew and con.", fixed=True
    )
    linked_prior: bool = setting(False, "The prior draws each latent given those before it.", fixed=True)
    memory: bool = setting(False, "Adds the losses recall and rew/ahead, and gates that help to remember.", fixed=True)
    carry: bool = setting(False, "The state holds continuous keys exactly, and predicts their change.", fixed=True)
    history: Several = setting(
        4, "With carry, the most past steps that a change is predicted from.", fixed=True, limit=64
    )
    basis: Index = setting(0, "With carry, random features that the fitted map may also read.", fixed=True, limit=1024)
    open_loop: Count = setting(2, "With carry, the steps over which changes are trained, unobserved.", limit=1000)
    action_critic: bool = setting(False, "The critic values actions, and the actor learns from that.", fixed=True)
    real_share: Share = setting(0.0, "With that, the share of real steps in what it learns. At 0, only dreams.")
    layer_norm: bool = setting(False, "Layer norms, which a CPU computes faster, in place of RMS norms.", fixed=True)
    image_net: ImageNet = setting("conv", 'The image networks: the paper\'s "conv", "lines" or "dense".', fixed=True)
    actor_lr_share: NonNegative = setting(1.0, "The actor's share of the learning rate.")

    def unused(self) -> dict[str, str]:
        unused = super().unused() | ({} if self.gain else {"balance": "a gain"})
        unused |= {} if self.carry else dict.fromkeys(["history", "basis", "open_loop"], "carry=True")
        if self.action_critic:
            unused |= dict.fromkeys(["repval_loss", "value_grad"], "action_critic=False")
        else:
            unused["real_share"] = "action_critic=True"
        return unused | ({"return_norm": "reward_gain=None, or preset='paper'"} if self.reward_gain else {})


SIZES = {
    "quick": widths(deter=128, hidden=64, classes=8, depth=4, units=64, stoch=16, layers=2),
    "quick_pixels": widths(deter=128, hidden=128, classes=16, depth=4, units=128, stoch=32, layers=1),
}

PRESET: dict[str, Any] = dict(
    size="quick",
    bins=101,
    linked_prior=True,
    memory=True,
    carry=True,
    layer_norm=True,
    gain=50.0,
    balance=True,
    reward_gain=10.0,
    rescale=True,
    envs=16,
    explorer_share=0.25,
    prefill=2048,
    train_ratio=12.0,
    batch_size=32,
    batch_length=6,
    discount=0.99,
    return_lambda=0.85,
    horizon=8,
    imagine_last=4,
    entropy=0.03,
    free_nats=0.0,
    lr=5e-3,
    muon_lr=0.02,
    warmup=20,
    lr_decay=500,
    actor_lr_share=0.7,
    slow_rate=0.3,
    repval_loss=False,  # what follows an explorer's step says nothing of the actor's returns
)
FOR_IMAGES: dict[str, Any] = dict(size="quick_pixels", image_net="lines")
WIDE, FOR_WIDE = 100, dict(hidden=128, units=128, layers=1)  # past so many numbers in all the vector keys
# A log is there to be predicted, and does not change as an agent's data does. The last digits come as the rate falls.
FOR_LOGS: dict[str, Any] = dict(history=32, basis=64, open_loop=16, lr_decay=100)
# An agent on vectors. Most of its update is the overhead of steps in a row, so it takes many short sequences.
FOR_VECTORS: dict[str, Any] = dict(batch_size=48, batch_length=4, imagine_last=3)
FOR_CARRIED: dict[str, Any] = dict(deter=64, stoch=8)  # where every key is, and the latents hold only surprises
FOR_VALUES: dict[str, Any] = dict(action_critic=True, real_share=0.4, horizon=2, imagine_last=4, return_lambda=0.9)
FOR_VALUES |= dict(lr=3e-3, actor_lr_share=1.0, slow_rate=0.4)
# A slope is noisier than a value, so it comes from a slower critic.
FOR_SLOPES: dict[str, Any] = dict(batch_size=64, batch_length=3, imagine_last=1, train_ratio=16.0, real_share=0.67)
FOR_SLOPES |= dict(return_lambda=0.75, entropy=0.2, lr_decay=2000, actor_lr_share=0.3, slow_rate=0.1)
