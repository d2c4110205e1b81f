"""Live subscriptions: recomputes subscribed pages when their board changes."""
