"""What an objective asks for beside the model that trains: its teacher and its judges. No weights load here."""

import torch

from ltune.data.tokens.encode import Encoder
from ltune.engine.replies import Replies
from ltune.evaluation.judges import open_judge
from ltune.loading.teacher import open_teacher
from ltune.objectives.objective import Objective
from ltune.objectives.step_runner import Companions
from ltune.types import Vocabulary


def open_companions(
    objective: Objective,
    encoder: Encoder,
    vocabulary: Vocabulary,
    is_chat: bool,
    device: torch.device,
    dtype: torch.dtype,
) -> Companions:
    teacher = objective.teacher and open_teacher(objective.teacher, encoder, vocabulary, is_chat, device, dtype)
    judges = {name: open_judge(*judge, "objective.rewards") for name, judge in objective.judges.items()}
    return Companions(Replies(encoder) if objective.max_new_tokens else None, teacher, judges)
