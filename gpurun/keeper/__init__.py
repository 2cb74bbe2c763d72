"""One lease from arrival to release, and the view of the machine that it is planned on."""
