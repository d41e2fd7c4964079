-- regex-key
SELECT regexp_replace(c_phone, '-.*', ''), count(*) FROM customer JOIN orders ON o_custkey = c_custkey GROUP BY 1;
-- regex
SELECT count(*) FROM orders WHERE regexp_replace(o_comment, 'fur+iously.*(deposits|packages)', '') <> o_comment;
-- ilike
SELECT count(*) FROM lineitem WHERE l_comment ILIKE '%Express%';
-- case-map
SELECT upper(l_shipmode), lower(l_shipinstruct), count(*) FROM lineitem GROUP BY 1, 2;
-- concat
SELECT l_returnflag || '-' || l_linestatus || '-' || l_shipmode, sum(l_quantity) FROM lineitem GROUP BY 1;
-- length
SELECT avg(length(l_comment)), sum(position('the' IN l_comment)) FROM lineitem;
-- substr
SELECT substr(l_comment, 1, 3), count(*) FROM lineitem GROUP BY 1;
-- replace
SELECT sum(length(replace(trim(o_comment), ' ', '_'))) FROM orders;
-- md5
SELECT count(DISTINCT md5(c_name)) FROM customer;
-- to-text
SELECT count(DISTINCT o_custkey::text) FROM orders;
-- from-text
SELECT sum(substr(o_clerk, 7)::int) FROM orders;
-- min-text
SELECT l_shipmode, min(l_comment), max(l_shipinstruct) FROM lineitem GROUP BY 1;
-- case
SELECT CASE WHEN l_shipmode IN ('AIR', 'REG AIR') THEN 'air' WHEN l_shipmode = 'SHIP' THEN 'sea' ELSE 'land' END,
       avg(l_extendedprice)
FROM lineitem GROUP BY 1;
-- month
SELECT date_trunc('month', l_shipdate::timestamp), sum(l_extendedprice * (1 - l_discount)) FROM lineitem GROUP BY 1;
-- weekday
SELECT extract(dow FROM l_shipdate), extract(year FROM l_shipdate), count(*) FROM lineitem GROUP BY 1, 2;
-- days
SELECT l_receiptdate - l_shipdate, count(*) FILTER (WHERE l_commitdate < l_receiptdate) FROM lineitem GROUP BY 1;
-- quotient
SELECT l_shipmode, avg(l_extendedprice / l_quantity) FROM lineitem GROUP BY 1;
-- buckets
SELECT round(l_extendedprice / 1000), count(*) FROM lineitem GROUP BY 1;
-- choices
SELECT sum(coalesce(nullif(l_discount, 0), 1) * greatest(l_tax, 0.02)) FROM lineitem;
-- modulo
SELECT l_orderkey % 1000, sum(l_partkey * 2 + l_suppkey) FROM lineitem GROUP BY 1;
-- moments
SELECT l_shipmode, stddev(l_extendedprice::float8), corr(l_quantity::float8, l_extendedprice::float8)
FROM lineitem GROUP BY 1;
-- stddev
SELECT l_suppkey, stddev(l_quantity) FROM lineitem GROUP BY 1;
-- median
SELECT l_shipmode, percentile_cont(0.5) WITHIN GROUP (ORDER BY l_extendedprice::float8) FROM lineitem GROUP BY 1;
-- distincts
SELECT l_shipmode, count(DISTINCT l_partkey), count(DISTINCT l_orderkey) FROM lineitem GROUP BY 1;
-- lists
SELECT max(length(s)) FROM (SELECT string_agg(o_orderpriority, ',' ORDER BY o_orderkey) AS s FROM orders GROUP BY o_custkey) x;
-- cube
SELECT l_returnflag, l_linestatus, l_shipmode, sum(l_quantity) FROM lineitem
GROUP BY CUBE (l_returnflag, l_linestatus, l_shipmode);
-- many-groups
SELECT count(*) FROM (SELECT l_comment FROM lineitem GROUP BY 1 HAVING count(*) > 3) x;
-- pairs
SELECT count(*) FROM (SELECT DISTINCT l_partkey, l_suppkey FROM lineitem) x;
-- wide-groups
SELECT c_name, c_address, n_name, sum(l_extendedprice) AS s
FROM lineitem JOIN orders ON l_orderkey = o_orderkey JOIN customer ON c_custkey = o_custkey
JOIN nation ON n_nationkey = c_nationkey
GROUP BY 1, 2, 3 ORDER BY s DESC LIMIT 10;
-- latest
SELECT count(*), sum(o_totalprice) FROM (
  SELECT o_totalprice, row_number() OVER (PARTITION BY o_custkey ORDER BY o_orderdate DESC, o_orderkey) AS n FROM orders) x
WHERE n = 1;
-- distinct-on
SELECT count(*), sum(o_totalprice) FROM (
  SELECT DISTINCT ON (o_custkey) o_totalprice FROM orders ORDER BY o_custkey, o_orderdate DESC, o_orderkey) x;
-- running
SELECT max(s) FROM (SELECT sum(o_totalprice) OVER (PARTITION BY o_custkey ORDER BY o_orderdate, o_orderkey) AS s FROM orders) x;
-- lag
SELECT avg(d) FROM (SELECT o_orderdate - lag(o_orderdate) OVER (PARTITION BY o_custkey ORDER BY o_orderdate) AS d FROM orders) x;
-- moving
SELECT max(s) FROM (SELECT avg(o_totalprice) OVER (ORDER BY o_orderkey ROWS 6 PRECEDING) AS s FROM orders) x;
-- text-join
SELECT count(*) FROM orders
JOIN (SELECT DISTINCT o_clerk, o_orderpriority FROM orders WHERE o_totalprice > 450000) b USING (o_clerk, o_orderpriority);
-- range-join
SELECT count(*) FROM orders
JOIN (SELECT n_nationkey * 20000 AS low, n_nationkey * 20000 + 20000 AS high FROM nation) b
  ON o_totalprice >= low AND o_totalprice < high;
-- full-join
SELECT count(*) FROM (SELECT * FROM orders WHERE o_orderstatus = 'F') a
FULL JOIN (SELECT l_orderkey, count(*) FROM lineitem GROUP BY 1) b ON l_orderkey = o_orderkey;
-- self-join
SELECT count(*) FROM lineitem a JOIN lineitem b ON a.l_orderkey = b.l_orderkey AND a.l_partkey < b.l_partkey;
-- cohorts
WITH firsts AS (SELECT o_custkey AS c, min(o_orderdate) AS d FROM orders GROUP BY 1)
SELECT extract(year FROM d), extract(year FROM o_orderdate), count(DISTINCT o_custkey)
FROM orders JOIN firsts ON c = o_custkey GROUP BY 1, 2;
-- except
SELECT count(*) FROM (SELECT l_partkey FROM lineitem WHERE l_shipdate < date '1993-01-01'
                      EXCEPT SELECT l_partkey FROM lineitem WHERE l_shipdate > date '1998-01-01') x;
-- deep-page
SELECT l_orderkey, l_comment FROM lineitem ORDER BY l_extendedprice DESC, l_orderkey, l_linenumber LIMIT 10 OFFSET 100000;
-- top-text
SELECT o_comment FROM orders ORDER BY o_comment LIMIT 10;
