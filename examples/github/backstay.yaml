agent: triage
model:
  id: anthropic/claude-sonnet-4-5-20250929
tools:
  comment_on_issue:
    python: issues:comment_on_issue
    reconcile: issues:find_comment
    compensate: issues:delete_comment
    owner: maintainers
    destinations: [api.github.com]
    credentials: {GITHUB_TOKEN: [issues.write]}
  close_issue:
    python: issues:close_issue
    reconcile: issues:find_closing
    compensate: issues:reopen_issue
    owner: maintainers
    destinations: [api.github.com]
    credentials: {GITHUB_TOKEN: [issues.write]}
