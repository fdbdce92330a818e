# Embeds the kernel preludes in the compiler as strings.
