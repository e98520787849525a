"""How few nodes a row reaches under smooth-step routing. Results: docs/paper.md."""
