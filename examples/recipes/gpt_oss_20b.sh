#!/usr/bin/env bash
exec python -m megalite pretrain "@$(dirname "$(readlink -f "$0")")/gpt_oss_20b.flags" "$@"
