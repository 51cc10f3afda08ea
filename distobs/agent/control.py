"""Hands the aggregator's control messages to a rank."""

from __future__ import annotations

import json
from typing import Any

from distobs.agent.rank.rank import Rank
from distobs.protocol.control import HANDLER as HANDLER
from distobs.protocol.wire import Answer


async def deliver(rank: Rank, message: dict[str, Any], timeout: float) -> Answer:
    return await rank.call(HANDLER, "", timeout, json.dumps(message).encode())
