#!/usr/bin/env bash
exec python -m megalite pretrain "@$(dirname "$(readlink -f "$0")")/gpt3_345m.flags" "$@"
