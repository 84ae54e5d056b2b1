#!/usr/bin/env bash
exec python -m megalite pretrain "@$(dirname "$(readlink -f "$0")")/mixtral_8x7b.flags" "$@"
