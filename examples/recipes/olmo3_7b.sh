#!/usr/bin/env bash
exec python -m megalite pretrain "@$(dirname "$(readlink -f "$0")")/olmo3_7b.flags" "$@"
