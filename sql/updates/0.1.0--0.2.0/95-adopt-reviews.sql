
-- Last, since it runs the new functions.
UPDATE weir.tables SET reading = weir.reading(relation);
SELECT weir.hold_source(relation) FROM weir.tables ORDER BY relation;
