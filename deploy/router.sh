#!/bin/sh
# Runs the smg router with the settings that suit lookup's replicas. The arguments say where it listens and finds them.

# A replica takes several keys, with spaces or commas between. The router takes the first.
read -r key _ <<END
$(printf %s "$LOOKUP_API_KEY" | tr , ' ')
END

exec smg launch \
    --policy cache_aware \
    --disable-tokenizer-autoload \
    --health-check-interval-secs 5 \
    --worker-startup-check-interval 2 \
    --shutdown-grace-period-secs 25 \
    --log-level warn \
    ${key:+"--api-key=$key"} \
    "$@"
