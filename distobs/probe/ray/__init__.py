"""The probe under Ray: in a driver, and in its workers. It never imports Ray, and asks none of its services."""
