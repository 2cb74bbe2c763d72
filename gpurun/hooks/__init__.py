"""Running --on-end commands and sending --notify messages, in processes that are no part of any job."""
