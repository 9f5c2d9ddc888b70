"""The headers of a model vendor's answer that are about the seller's own account with that vendor."""

# No caller may see a header whose name starts with one of these. The vendors' other headers pass, because
# their clients read some of them, such as `openai-poll-after-ms`.
SELLERS_HEADERS = (
    # These state the seller's limits, which a caller's client would take for its own.
    b"x-ratelimit-",
    b"anthropic-ratelimit-",
    b"anthropic-priority-",
    b"anthropic-fast-",
    # These name the seller's account.
    b"openai-organization",
    b"openai-project",
    b"anthropic-organization-",
    b"anthropic-workspace-",
)
