"""What any engine's plugin needs: tickets, settings, identity and a rank's set-up."""
