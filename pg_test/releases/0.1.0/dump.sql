--
-- PostgreSQL database dump
--


-- Dumped from database version 18.6
-- Dumped by pg_dump version 18.6

SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;

--
-- Name: crm; Type: SCHEMA; Schema: -; Owner: postgres
--

CREATE SCHEMA crm;


ALTER SCHEMA crm OWNER TO postgres;

--
-- Name: mart; Type: SCHEMA; Schema: -; Owner: postgres
--

CREATE SCHEMA mart;


ALTER SCHEMA mart OWNER TO postgres;

--
-- Name: mart_views; Type: SCHEMA; Schema: -; Owner: postgres
--

CREATE SCHEMA mart_views;


ALTER SCHEMA mart_views OWNER TO postgres;

--
-- Name: weir; Type: SCHEMA; Schema: -; Owner: postgres
--

CREATE SCHEMA weir;


ALTER SCHEMA weir OWNER TO postgres;

--
-- Name: weir; Type: EXTENSION; Schema: -; Owner: -
--

CREATE EXTENSION IF NOT EXISTS weir WITH SCHEMA weir;


--
-- Name: EXTENSION weir; Type: COMMENT; Schema: -; Owner: 
--

COMMENT ON EXTENSION weir IS 'One governed SQL surface over Postgres, Apache Iceberg and ClickHouse';


--
-- Name: add_orders(integer, integer); Type: PROCEDURE; Schema: public; Owner: postgres
--

CREATE PROCEDURE public.add_orders(IN first integer, IN last integer)
    LANGUAGE sql
    AS $$
  INSERT INTO crm.orders
  SELECT o, customer_id, device, login, 4000 + n, ARRAY[n, NULL, 70000], email, o * 1.25
  FROM generate_series(first, last) o JOIN public.people ON n = 1 + o % 8 $$;


ALTER PROCEDURE public.add_orders(IN first integer, IN last integer) OWNER TO postgres;

--
-- Name: events; Type: SERVER; Schema: -; Owner: postgres
--

CREATE SERVER events FOREIGN DATA WRAPPER weir_clickhouse OPTIONS (
    url '@CLICKHOUSE@'
);


ALTER SERVER events OWNER TO postgres;

--
-- Name: USER MAPPING public SERVER events; Type: USER MAPPING; Schema: -; Owner: postgres
--

CREATE USER MAPPING FOR public SERVER events OPTIONS (
    password 'weir-secret:1:733bd4de-ef38-4483-a16e-f89792b6247f',
    "user" 'reader'
);


--
-- Name: lake; Type: SERVER; Schema: -; Owner: postgres
--

CREATE SERVER lake FOREIGN DATA WRAPPER weir_iceberg OPTIONS (
    type 'postgres',
    warehouse 'file:///proc/self/cwd/warehouse'
);


ALTER SERVER lake OWNER TO postgres;

--
-- Name: customers; Type: FOREIGN TABLE; Schema: crm; Owner: postgres
--

CREATE FOREIGN TABLE crm.customers (
    n integer,
    tenant text,
    customer_id bigint,
    device uuid,
    login text,
    email text,
    ssn text
)
SERVER lake
OPTIONS (
    schema_name 'crm',
    table_name 'customers'
);


ALTER FOREIGN TABLE crm.customers OWNER TO postgres;

--
-- Name: orders; Type: FOREIGN TABLE; Schema: crm; Owner: postgres
--

CREATE FOREIGN TABLE crm.orders (
    n integer,
    customer_id bigint,
    device uuid,
    login text,
    card numeric(12,0),
    friends integer[],
    email text,
    amount numeric(9,2)
)
SERVER lake
OPTIONS (
    schema_name 'crm',
    table_name 'orders'
);


ALTER FOREIGN TABLE crm.orders OWNER TO postgres;

--
-- Name: profiles; Type: FOREIGN TABLE; Schema: crm; Owner: postgres
--

CREATE FOREIGN TABLE crm.profiles (
    n integer,
    owner jsonb,
    tags jsonb
)
SERVER lake
OPTIONS (
    schema_name 'crm',
    table_name 'profiles'
);
ALTER FOREIGN TABLE ONLY crm.profiles ALTER COLUMN n OPTIONS (
    column_name 'n'
);
ALTER FOREIGN TABLE ONLY crm.profiles ALTER COLUMN owner OPTIONS (
    column_name 'owner'
);
ALTER FOREIGN TABLE ONLY crm.profiles ALTER COLUMN tags OPTIONS (
    column_name 'tags'
);


ALTER FOREIGN TABLE crm.profiles OWNER TO postgres;

--
-- Name: accounts; Type: FOREIGN TABLE; Schema: mart; Owner: etl
--

CREATE FOREIGN TABLE mart.accounts (
    n integer,
    customer_id integer
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'accounts'
);


ALTER FOREIGN TABLE mart.accounts OWNER TO etl;

--
-- Name: draft; Type: FOREIGN TABLE; Schema: mart; Owner: etl
--

CREATE FOREIGN TABLE mart.draft (
    n integer,
    customer_id bigint
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'draft'
);


ALTER FOREIGN TABLE mart.draft OWNER TO etl;

--
-- Name: first_orders; Type: FOREIGN TABLE; Schema: mart; Owner: postgres
--

CREATE FOREIGN TABLE mart.first_orders (
    n integer,
    customer_id bigint
)
SERVER lake
OPTIONS (
    snapshot_id '6459739579844446694',
    table_name 'orders'
);


ALTER FOREIGN TABLE mart.first_orders OWNER TO postgres;

--
-- Name: late; Type: FOREIGN TABLE; Schema: mart; Owner: late
--

CREATE FOREIGN TABLE mart.late (
    n integer,
    customer_id bigint
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'late'
);


ALTER FOREIGN TABLE mart.late OWNER TO late;

--
-- Name: latest; Type: FOREIGN TABLE; Schema: mart; Owner: etl
--

CREATE FOREIGN TABLE mart.latest (
    customer_id bigint,
    device uuid,
    n integer
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'latest'
);


ALTER FOREIGN TABLE mart.latest OWNER TO etl;

--
-- Name: on_draft; Type: FOREIGN TABLE; Schema: mart; Owner: etl
--

CREATE FOREIGN TABLE mart.on_draft (
    n integer,
    customer_id bigint
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'on_draft'
);


ALTER FOREIGN TABLE mart.on_draft OWNER TO etl;

--
-- Name: orders; Type: FOREIGN TABLE; Schema: mart; Owner: etl
--

CREATE FOREIGN TABLE mart.orders (
    n integer,
    customer_id bigint,
    device uuid,
    login text,
    card numeric(12,0),
    friends integer[],
    email text,
    amount numeric(9,2)
)
SERVER lake
OPTIONS (
    partition_by 'truncate(1000, customer_id)',
    schema_name 'mart',
    table_name 'orders'
);


ALTER FOREIGN TABLE mart.orders OWNER TO etl;

--
-- Name: owners; Type: FOREIGN TABLE; Schema: mart; Owner: etl
--

CREATE FOREIGN TABLE mart.owners (
    n integer,
    owner text
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'owners'
);


ALTER FOREIGN TABLE mart.owners OWNER TO etl;

--
-- Name: raw; Type: FOREIGN TABLE; Schema: mart; Owner: billing
--

CREATE FOREIGN TABLE mart.raw (
    n integer,
    customer_id bigint
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'raw'
);


ALTER FOREIGN TABLE mart.raw OWNER TO billing;

--
-- Name: spend; Type: FOREIGN TABLE; Schema: mart; Owner: etl
--

CREATE FOREIGN TABLE mart.spend (
    customer_id bigint,
    device uuid,
    total numeric(38,2)
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'spend'
);


ALTER FOREIGN TABLE mart.spend OWNER TO etl;

--
-- Name: sums; Type: FOREIGN TABLE; Schema: mart; Owner: etl
--

CREATE FOREIGN TABLE mart.sums (
    n integer,
    next bigint
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'sums'
);


ALTER FOREIGN TABLE mart.sums OWNER TO etl;

--
-- Name: twice; Type: FOREIGN TABLE; Schema: mart; Owner: etl
--

CREATE FOREIGN TABLE mart.twice (
    n integer,
    customer_id bigint,
    device uuid
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'twice'
);


ALTER FOREIGN TABLE mart.twice OWNER TO etl;

--
-- Name: visits; Type: FOREIGN TABLE; Schema: mart; Owner: etl
--

CREATE FOREIGN TABLE mart.visits (
    n integer,
    page text
)
SERVER lake
OPTIONS (
    schema_name 'mart',
    table_name 'visits'
);


ALTER FOREIGN TABLE mart.visits OWNER TO etl;

--
-- Name: accounts; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.accounts WITH (security_invoker='true') AS
 SELECT n,
    customer_id
   FROM mart.accounts
  WHERE weir.require_usage('mart.accounts'::regclass);


ALTER VIEW mart_views.accounts OWNER TO postgres;

--
-- Name: draft; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.draft WITH (security_invoker='true') AS
 SELECT n,
    customer_id
   FROM mart.draft
  WHERE weir.require_usage('mart.draft'::regclass);


ALTER VIEW mart_views.draft OWNER TO postgres;

--
-- Name: first_orders; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.first_orders WITH (security_invoker='true') AS
 SELECT n,
    customer_id
   FROM mart.first_orders
  WHERE weir.require_usage('mart.first_orders'::regclass);


ALTER VIEW mart_views.first_orders OWNER TO postgres;

--
-- Name: late; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.late WITH (security_invoker='true') AS
 SELECT n,
    customer_id
   FROM mart.late
  WHERE weir.require_usage('mart.late'::regclass);


ALTER VIEW mart_views.late OWNER TO postgres;

--
-- Name: latest; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.latest WITH (security_invoker='true') AS
 SELECT customer_id,
    device,
    n
   FROM mart.latest
  WHERE weir.require_usage('mart.latest'::regclass);


ALTER VIEW mart_views.latest OWNER TO postgres;

--
-- Name: on_draft; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.on_draft WITH (security_invoker='true') AS
 SELECT n,
    customer_id
   FROM mart.on_draft
  WHERE weir.require_usage('mart.on_draft'::regclass);


ALTER VIEW mart_views.on_draft OWNER TO postgres;

--
-- Name: orders; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.orders WITH (security_invoker='true') AS
 SELECT n,
    customer_id,
    device,
    login,
    card,
    friends,
    email,
    amount
   FROM mart.orders
  WHERE weir.require_usage('mart.orders'::regclass);


ALTER VIEW mart_views.orders OWNER TO postgres;

--
-- Name: owners; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.owners WITH (security_invoker='true') AS
 SELECT n,
    owner
   FROM mart.owners
  WHERE weir.require_usage('mart.owners'::regclass);


ALTER VIEW mart_views.owners OWNER TO postgres;

--
-- Name: raw; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.raw WITH (security_invoker='true') AS
 SELECT n,
    customer_id
   FROM mart.raw
  WHERE weir.require_usage('mart.raw'::regclass);


ALTER VIEW mart_views.raw OWNER TO postgres;

--
-- Name: spend; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.spend WITH (security_invoker='true') AS
 SELECT customer_id,
    device,
    total
   FROM mart.spend
  WHERE weir.require_usage('mart.spend'::regclass);


ALTER VIEW mart_views.spend OWNER TO postgres;

--
-- Name: sums; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.sums WITH (security_invoker='true') AS
 SELECT n,
    next
   FROM mart.sums
  WHERE weir.require_usage('mart.sums'::regclass);


ALTER VIEW mart_views.sums OWNER TO postgres;

--
-- Name: twice; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.twice WITH (security_invoker='true') AS
 SELECT n,
    customer_id,
    device
   FROM mart.twice
  WHERE weir.require_usage('mart.twice'::regclass);


ALTER VIEW mart_views.twice OWNER TO postgres;

--
-- Name: visits; Type: VIEW; Schema: mart_views; Owner: postgres
--

CREATE VIEW mart_views.visits WITH (security_invoker='true') AS
 SELECT n,
    page
   FROM mart.visits
  WHERE weir.require_usage('mart.visits'::regclass);


ALTER VIEW mart_views.visits OWNER TO postgres;

SET default_tablespace = '';

SET default_table_access_method = heap;

--
-- Name: accounts; Type: TABLE; Schema: public; Owner: postgres
--

CREATE TABLE public.accounts (
    n integer NOT NULL,
    tenant text,
    customer_id integer,
    email text,
    prefs jsonb
);


ALTER TABLE public.accounts OWNER TO postgres;

--
-- Name: accounts_governed; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.accounts_governed WITH (security_barrier='true') AS
 WITH gate AS (
         SELECT weir.admit('public.accounts'::regclass) AS admit
        )
 SELECT n,
    tenant,
    weir.masked(customer_id, 'public.accounts'::regclass, 'customer_id'::text, ( SELECT hash_key.key
           FROM weir.hash_key
          WHERE (hash_key.version = 1))) AS customer_id,
    weir.masked(email, 'public.accounts'::regclass, 'email'::text, NULL::bytea) AS email,
    weir.masked(prefs, 'public.accounts'::regclass, 'prefs'::text, NULL::bytea) AS prefs
   FROM public.accounts
  WHERE (( SELECT gate.admit
           FROM gate) AND ((( SELECT weir.granted_values('public.accounts'::regclass, 'tenant'::text) AS granted_values) IS NULL) OR (tenant = ANY (( SELECT weir.granted_values('public.accounts'::regclass, 'tenant'::text) AS granted_values)::text[]))) AND (
        CASE
            WHEN ( SELECT weir.policy_applies('public.accounts'::regclass, 'analyst'::text) AS policy_applies) THEN true
            ELSE false
        END OR
        CASE
            WHEN ( SELECT weir.policy_applies('public.accounts'::regclass, 'etl'::text) AS policy_applies) THEN true
            ELSE false
        END OR
        CASE
            WHEN ( SELECT weir.policy_applies('public.accounts'::regclass, 'partner'::text) AS policy_applies) THEN (n < 6)
            ELSE false
        END OR
        CASE
            WHEN ( SELECT weir.policy_applies('public.accounts'::regclass, 'support'::text) AS policy_applies) THEN true
            ELSE false
        END));


ALTER VIEW public.accounts_governed OWNER TO postgres;

--
-- Name: people; Type: VIEW; Schema: public; Owner: postgres
--

CREATE VIEW public.people AS
 SELECT n,
    (ARRAY['acme'::text, 'bolt'::text])[(1 + (n % 2))] AS tenant,
    ((10)::double precision ^ ((n - 1))::double precision) AS customer_id,
    (md5(('device'::text || n)))::uuid AS device,
    ('login'::text || n) AS login,
    (n || '@example.com'::text) AS email
   FROM generate_series(1, 8) n(n);


ALTER VIEW public.people OWNER TO postgres;

--
-- Name: visits; Type: TABLE; Schema: public; Owner: postgres
--

CREATE TABLE public.visits (
    n integer,
    page text
);


ALTER TABLE public.visits OWNER TO postgres;

--
-- Data for Name: accounts; Type: TABLE DATA; Schema: public; Owner: postgres
--

COPY public.accounts (n, tenant, customer_id, email, prefs) FROM stdin;
1	bolt	1	1@example.com	{"theme": "dark", "contact": "1@example.com"}
2	acme	10	2@example.com	{"theme": "dark", "contact": "2@example.com"}
3	bolt	100	3@example.com	{"theme": "dark", "contact": "3@example.com"}
4	acme	1000	4@example.com	{"theme": "dark", "contact": "4@example.com"}
5	bolt	10000	5@example.com	{"theme": "dark", "contact": "5@example.com"}
6	acme	100000	6@example.com	{"theme": "dark", "contact": "6@example.com"}
7	bolt	1000000	7@example.com	{"theme": "dark", "contact": "7@example.com"}
8	acme	10000000	8@example.com	{"theme": "dark", "contact": "8@example.com"}
\.


--
-- Data for Name: visits; Type: TABLE DATA; Schema: public; Owner: postgres
--

COPY public.visits (n, page) FROM stdin;
1	/
2	/help
2	/help
3	/
\.


--
-- Data for Name: annotations; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.annotations (relation, owner, tags, terms, notes, sample_rate, stale_after) FROM stdin;
crm.orders	\N	{}	{ARR}	\N	\N	\N
\.


--
-- Data for Name: classes; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.classes (class, mask, scopes_rows) FROM stdin;
email	partial	f
handle	hash	f
\.


--
-- Data for Name: tables; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.tables (relation, status, identity, seen, classified, has_row_policies, masking_view, generated_filter, scanned_at) FROM stdin;
crm.customers	approved	da075bb2-ba30-4dd1-a72e-431dfc7cc2ea	{1,2,3,4,5,6,7}	7	t	\N	\N	2027-01-02 13:54:03.726801+00
crm.orders	approved	ce9d1fa6-86e0-4ec1-b129-dd9da51b1673	{1,2,3,4,5,6,7,8}	8	f	\N	\N	2027-01-02 13:54:03.779199+00
public.accounts	approved		{n,tenant,customer_id,email,prefs}	7	t	public.accounts_governed	((SELECT weir.granted_values('public.accounts', 'tenant')) IS NULL OR tenant::text = ANY ((SELECT weir.granted_values('public.accounts', 'tenant'))::text[])) AND (CASE WHEN (SELECT weir.policy_applies('public.accounts', 'analyst')) THEN true ELSE false END OR CASE WHEN (SELECT weir.policy_applies('public.accounts', 'etl')) THEN true ELSE false END OR CASE WHEN (SELECT weir.policy_applies('public.accounts', 'partner')) THEN (n < 6) ELSE false END OR CASE WHEN (SELECT weir.policy_applies('public.accounts', 'support')) THEN true ELSE false END)	2027-01-02 13:54:03.846703+00
mart.latest	approved	858b8170-107e-4006-bb8e-c08d3872b3dc	{1,2,3}	3	f	\N	\N	2027-01-02 13:54:08.99248+00
crm.profiles	approved	c190473d-f963-4ed1-b5ae-4f02d6f2d508	{1,2,3}	8	f	\N	\N	2027-01-02 13:54:03.817029+00
mart.accounts	approved	7f645ab3-e8b3-427c-ac8e-b8fca7666ff7	{1,2}	2	f	\N	\N	2027-01-02 13:54:09.049584+00
mart.twice	approved	9a495c46-e984-494a-a699-56c251b7b94b	{1,2,3}	3	f	\N	\N	2027-01-02 13:54:09.081004+00
mart.on_draft	approved	35faee31-bca4-4ca0-8950-25d3a1c59377	{1,2}	2	f	\N	\N	2027-01-02 13:54:09.112038+00
mart.visits	approved	5b18dcff-3299-453c-9b85-d78849555e04	{1,2}	2	f	\N	\N	2027-01-02 13:54:08.846522+00
mart.orders	approved	f4bb622c-ddc3-4478-b48b-4ef99e6cf9bc	{1,2,3,4,5,6,7,8}	8	f	\N	\N	2027-01-02 13:54:08.900666+00
mart.spend	approved	8521ae9b-8cba-4ec9-8160-73d98cf01bcc	{1,2,3}	3	f	\N	\N	2027-01-02 13:54:08.956781+00
mart.sums	approved	9505f6b0-19cf-464e-a5ed-14a81f83351e	{1,2}	2	f	\N	\N	2027-01-02 13:54:09.13873+00
mart.owners	approved	5b57bf9f-42d1-4eb9-a0f1-861117b567e7	{1,2}	2	f	\N	\N	2027-01-02 13:54:09.165552+00
mart.raw	approved	6c296894-30ea-4c28-8b44-5877165b7c23	{1,2}	2	f	\N	\N	2027-01-02 13:54:09.195983+00
mart.late	approved	356e4fb1-61ab-4bb5-ac98-ab3f5ad7da64	{1,2}	2	f	\N	\N	2027-01-02 13:54:09.22464+00
mart.first_orders	approved	f4bb622c-ddc3-4478-b48b-4ef99e6cf9bc	{1,2,3,4,5,6,7,8}	2	f	\N	\N	2027-01-02 13:54:09.307844+00
\.


--
-- Data for Name: classification; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.classification (relation, class, status, confidence, evidence, explicit, mask, scopes_rows, attname, path, remote_name, identity, remote_type, queued, scanned_at) FROM stdin;
public.accounts	user_id	approved	1	decided by postgres	t	hash	f	customer_id	{}	customer_id	customer_id		f	2027-01-02 13:54:03.887223+00
public.accounts	email	approved	1	decided by postgres	t	partial	f	email	{}	email	email		f	2027-01-02 13:54:03.887254+00
public.accounts	none	approved	1	decided by postgres	t	none	f	n	{}	n	n		f	2027-01-02 13:54:03.887265+00
public.accounts	none	approved	0.8	nothing personal was found	f	none	f	prefs	{theme}	\N	\N	\N	f	2027-01-02 13:54:03.84513+00
crm.orders	none	approved	1	decided by postgres	t	none	f	amount	{}	amount	8	decimal(9, 2)	f	2027-01-02 13:54:03.802883+00
crm.orders	user_id	approved	1	decided by postgres	t	hash	f	card	{}	card	5	decimal(12, 0)	f	2027-01-02 13:54:03.802913+00
crm.orders	user_id	approved	1	decided by postgres	t	hash	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:54:03.802926+00
crm.orders	user_id	approved	1	decided by postgres	t	hash	f	device	{}	device	3	uuid	f	2027-01-02 13:54:03.802937+00
crm.orders	email	approved	1	decided by postgres	t	partial	f	email	{}	email	7	string	f	2027-01-02 13:54:03.802947+00
crm.orders	user_id	approved	1	decided by postgres	t	hash	f	friends	{}	friends	6	list<9: element int>	f	2027-01-02 13:54:03.802956+00
crm.orders	handle	approved	1	decided by postgres	t	hash	f	login	{}	login	4	string	f	2027-01-02 13:54:03.802965+00
crm.orders	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:03.802973+00
public.accounts	tenant	approved	1	decided by postgres	t	none	t	tenant	{}	tenant	tenant		f	2027-01-02 13:54:03.887284+00
crm.customers	user_id	approved	1	decided by postgres	t	hash	f	customer_id	{}	customer_id	3	long	f	2027-01-02 13:54:03.756665+00
crm.customers	user_id	approved	1	decided by postgres	t	hash	f	device	{}	device	4	uuid	f	2027-01-02 13:54:03.756698+00
crm.customers	none	denied	1	decided by postgres	t	none	f	ssn	{}	ssn	7	string	f	2027-01-02 13:54:03.756739+00
crm.customers	email	approved	1	decided by postgres	t	partial	f	email	{}	email	6	string	f	2027-01-02 13:54:03.756711+00
crm.customers	handle	approved	1	decided by postgres	t	hash	f	login	{}	login	5	string	f	2027-01-02 13:54:03.756721+00
crm.customers	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:03.756729+00
crm.customers	tenant	approved	1	decided by postgres	t	none	t	tenant	{}	tenant	2	string	f	2027-01-02 13:54:03.756747+00
crm.profiles	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:03.833785+00
crm.profiles	free_text	approved	0.99	in field email, the name suggests email, and 4 of 4 distinct sampled values are email addresses, among other kinds of personal data	f	redact	f	owner	{}	owner	2	struct<4: customer_id long, 5: email string, 6: plan string>	f	2027-01-02 13:54:03.833818+00
crm.profiles	user_id	approved	1	decided by postgres	t	hash	f	owner	{customer_id}	\N	\N	\N	f	2027-01-02 13:54:03.816774+00
crm.profiles	email	approved	1	decided by postgres	t	partial	f	owner	{email}	\N	\N	\N	f	2027-01-02 13:54:03.816783+00
crm.profiles	none	approved	0.8	nothing personal was found	f	none	f	owner	{plan}	\N	\N	\N	f	2027-01-02 13:54:03.816669+00
crm.profiles	phone	approved	0.99	in field phone, the name suggests phone, and 4 of 4 distinct sampled values are international phone numbers	f	redact	f	tags	{}	tags	3	map<7: key string, 8: value string>	f	2027-01-02 13:54:03.83383+00
crm.profiles	none	approved	0.8	nothing personal was found	f	none	f	tags	{colour}	\N	\N	\N	f	2027-01-02 13:54:03.816716+00
crm.profiles	phone	approved	1	decided by postgres	t	redact	f	tags	{phone}	\N	\N	\N	f	2027-01-02 13:54:03.816742+00
public.accounts	email	approved	0.9	in field contact, 8 of 8 distinct sampled values are email addresses	f	partial	f	prefs	{}	prefs	prefs		f	2027-01-02 13:54:03.887276+00
public.accounts	email	approved	1	decided by postgres	t	partial	f	prefs	{contact}	\N	\N	\N	f	2027-01-02 13:54:03.846217+00
mart.visits	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:08.862452+00
mart.visits	none	approved	1	decided by postgres	t	none	f	page	{}	page	2	string	f	2027-01-02 13:54:08.862486+00
mart.accounts	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	int	f	2027-01-02 13:54:09.062974+00
mart.accounts	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:09.063004+00
mart.spend	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	1	long	f	2027-01-02 13:54:08.970609+00
mart.spend	none	approved	1	decided by postgres	t	none	f	device	{}	device	2	uuid	f	2027-01-02 13:54:08.97064+00
mart.spend	none	approved	1	decided by postgres	t	none	f	total	{}	total	3	decimal(38, 2)	f	2027-01-02 13:54:08.970651+00
mart.latest	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	1	long	f	2027-01-02 13:54:09.010909+00
mart.orders	none	approved	1	decided by postgres	t	none	f	amount	{}	amount	8	decimal(9, 2)	f	2027-01-02 13:54:08.938183+00
mart.orders	none	approved	1	decided by postgres	t	none	f	card	{}	card	5	decimal(12, 0)	f	2027-01-02 13:54:08.938213+00
mart.orders	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:54:08.938224+00
mart.orders	none	approved	1	decided by postgres	t	none	f	device	{}	device	3	uuid	f	2027-01-02 13:54:08.938235+00
mart.orders	none	approved	1	decided by postgres	t	none	f	email	{}	email	7	string	f	2027-01-02 13:54:08.938245+00
mart.orders	none	approved	1	decided by postgres	t	none	f	friends	{}	friends	6	list<9: element int>	f	2027-01-02 13:54:08.938254+00
mart.orders	none	approved	1	decided by postgres	t	none	f	login	{}	login	4	string	f	2027-01-02 13:54:08.938263+00
mart.orders	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:08.93827+00
mart.latest	none	approved	1	decided by postgres	t	none	f	device	{}	device	2	uuid	f	2027-01-02 13:54:09.01094+00
mart.latest	none	approved	1	decided by postgres	t	none	f	n	{}	n	3	int	f	2027-01-02 13:54:09.010952+00
mart.twice	user_id	approved	1	decided by postgres	t	hash	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:54:09.093862+00
mart.twice	none	approved	1	decided by postgres	t	none	f	device	{}	device	3	uuid	f	2027-01-02 13:54:09.093892+00
mart.twice	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:09.093902+00
mart.on_draft	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:54:09.12141+00
mart.on_draft	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:09.121454+00
mart.owners	none	approved	1	decided by postgres	t	none	f	owner	{}	owner	2	string	f	2027-01-02 13:54:09.174511+00
mart.raw	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:54:09.203756+00
mart.sums	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:09.14554+00
mart.sums	none	approved	1	decided by postgres	t	none	f	next	{}	next	2	long	f	2027-01-02 13:54:09.145569+00
mart.owners	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:09.174481+00
mart.raw	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:09.203784+00
mart.late	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:54:09.233003+00
mart.late	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:09.233031+00
mart.first_orders	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:54:09.317238+00
mart.first_orders	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:54:09.317267+00
\.


--
-- Data for Name: dashboard_definitions; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.dashboard_definitions (name, title, description) FROM stdin;
sales	Sales	\N
\.


--
-- Data for Name: dashboard_queries; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.dashboard_queries (dashboard, title, place, query, schemas, chart, x, y, series) FROM stdin;
sales	By tenant	1	SELECT tenant, sum(total) AS total\n  FROM crm.customers JOIN mart.spend USING (customer_id) GROUP BY 1 ORDER BY 1	{public}	bar	\N	{}	\N
\.


--
-- Data for Name: dashboard_roles; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.dashboard_roles (dashboard, role, owns) FROM stdin;
sales	analyst	t
sales	partner	f
\.


--
-- Data for Name: fingerprints; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.fingerprints (relation, attname, fingerprint) FROM stdin;
crm.customers	device	1:ElUhJFR+zvFqsphecBHQIoMKYQmf2sF8ukwkUsSSqjo
crm.customers	ssn	1:QPBeEEnsfGBMtwUyTwMrQJH0+p+pOM5RzjdCifnUvPc
crm.customers	login	1:DseZcEdXbh9k+EsbciaSaYuZdRWQ6dpopor/J+irTIE
crm.customers	email	1:W7t1loKI9/OFiEBWjk627rdX7Qa/c8Eo0susweLc+DI
crm.orders	login	1:DseZcEdXbh9k+EsbciaSaYuZdRWQ6dpopor/J+irTIE
crm.orders	device	1:ElUhJFR+zvFqsphecBHQIoMKYQmf2sF8ukwkUsSSqjo
crm.orders	email	1:W7t1loKI9/OFiEBWjk627rdX7Qa/c8Eo0susweLc+DI
public.accounts	email	1:W7t1loKI9/OFiEBWjk627rdX7Qa/c8Eo0susweLc+DI
mart.orders	friends	1:G0hr8h36MgY2cx5IR6z10l+z66Vku/3ooy55tqeYnqvf7Ul7
mart.orders	device	1:E+Ke80yx2oNUbO9saxPmepBbk7+VFwPLp1Xhd90h+tE
mart.orders	customer_id	1:LTAhUV+z66V3tndrgCrcRpWSH5qmdri24f/jj+d12fI
mart.orders	login	1:OJhzXUsQoVht1306hNnLxZGHtsGbwEx6wy11+d5Erw0
mart.spend	device	1:E+Ke80yx2oNUbO9saxPmepBbk7+VFwPLp1Xhd90h+tE
mart.spend	customer_id	1:LTAhUV+z66V3tndrgCrcRpWSH5qmdri24f/jj+d12fI
mart.latest	device	1:E+Ke80yx2oNUbO9saxPmepBbk7+VFwPLp1Xhd90h+tE
mart.latest	customer_id	1:LTAhUV+z66V3tndrgCrcRpWSH5qmdri24f/jj+d12fI
mart.accounts	customer_id	1:LTAhUV+z66V3tndrgCrcRpWSH5qmdri24f/jj+d12fI
mart.twice	device	1:E+Ke80yx2oNUbO9saxPmepBbk7+VFwPLp1Xhd90h+tE
mart.twice	customer_id	1:LTAhUV+z66V3tndrgCrcRpWSH5qmdri24f/jj+d12fI
mart.on_draft	customer_id	1:LTAhUV+z66V3tndrgCrcRpWSH5qmdri24f/jj+d12fI
mart.sums	next	1:ACWYsy8Z3eE+5TJqjnbnR7SbmhLDr/eu5EL0UeY6ufs
mart.late	customer_id	1:LTAhUV+z66V3tndrgCrcRpWSH5qmdri24f/jj+d12fI
mart.first_orders	customer_id	1:LTAhUV+z66V3tndrgCrcRpWSH5qmdri24f/jj+d12fI
\.


--
-- Data for Name: glossary; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.glossary (term, definition, synonyms, mentioned, words) FROM stdin;
ARR	Yearly revenue	{}	'arr'	'arr'
\.


--
-- Data for Name: hash_key; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.hash_key (version, key) FROM stdin;
1	\\x9f8989c3235b91b4fb3a7d82d02de05488541ea90b2a6b9e978eae91737fde1c78bcb03f1f9b7183e64019d40523f5a9
\.


--
-- Data for Name: history; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.history (at, role, action, relation, column_name, detail) FROM stdin;
2027-01-02 13:54:02.247362+00	postgres	manage	crm.customers	\N	da075bb2-ba30-4dd1-a72e-431dfc7cc2ea
2027-01-02 13:54:02.276154+00	postgres	manage	crm.orders	\N	ce9d1fa6-86e0-4ec1-b129-dd9da51b1673
2027-01-02 13:54:02.293826+00	postgres	define class	\N	\N	email has mask partial
2027-01-02 13:54:02.295855+00	postgres	define class	\N	\N	handle has mask hash
2027-01-02 13:54:03.224523+00	postgres	scan	crm.customers	\N	new proposals: 7
2027-01-02 13:54:03.240422+00	postgres	review column	crm.customers	n	class none, pending (was none, pending)
2027-01-02 13:54:03.244827+00	postgres	review column	crm.customers	tenant	class tenant, pending (was none, pending)
2027-01-02 13:54:03.251832+00	postgres	review column	crm.customers	customer_id	class user_id, pending (was user_id, pending)
2027-01-02 13:54:03.256618+00	postgres	review column	crm.customers	device	class user_id, pending (was none, pending)
2027-01-02 13:54:03.263668+00	postgres	review column	crm.customers	login	class handle, pending (was user_id, pending)
2027-01-02 13:54:03.271342+00	postgres	review column	crm.customers	email	class email, pending (was email, pending)
2027-01-02 13:54:03.274874+00	postgres	review column	crm.customers	ssn	class none, pending (was national_id, pending)
2027-01-02 13:54:03.284731+00	postgres	review column	crm.customers	customer_id	class user_id, approved (was user_id, pending)
2027-01-02 13:54:03.284843+00	postgres	review column	crm.customers	device	class user_id, approved (was user_id, pending)
2027-01-02 13:54:03.284902+00	postgres	review column	crm.customers	email	class email, approved (was email, pending)
2027-01-02 13:54:03.284956+00	postgres	review column	crm.customers	login	class handle, approved (was handle, pending)
2027-01-02 13:54:03.285008+00	postgres	review column	crm.customers	n	class none, approved (was none, pending)
2027-01-02 13:54:03.285058+00	postgres	review column	crm.customers	ssn	class none, approved (was none, pending)
2027-01-02 13:54:03.285107+00	postgres	review column	crm.customers	tenant	class tenant, approved (was tenant, pending)
2027-01-02 13:54:03.29017+00	postgres	approved	crm.customers	\N	\N
2027-01-02 13:54:03.307197+00	postgres	scan	crm.orders	\N	new proposals: 8
2027-01-02 13:54:03.310917+00	postgres	review column	crm.orders	n	class none, pending (was none, pending)
2027-01-02 13:54:03.314057+00	postgres	review column	crm.orders	customer_id	class user_id, pending (was user_id, pending)
2027-01-02 13:54:03.317041+00	postgres	review column	crm.orders	device	class user_id, pending (was none, pending)
2027-01-02 13:54:03.321827+00	postgres	review column	crm.orders	login	class handle, pending (was user_id, pending)
2027-01-02 13:54:03.323116+00	postgres	review column	crm.orders	card	class user_id, pending (was none, pending)
2027-01-02 13:54:03.324311+00	postgres	review column	crm.orders	friends	class user_id, pending (was none, pending)
2027-01-02 13:54:03.330521+00	postgres	review column	crm.orders	email	class email, pending (was email, pending)
2027-01-02 13:54:03.332017+00	postgres	review column	crm.orders	amount	class none, pending (was none, pending)
2027-01-02 13:54:03.34152+00	postgres	review column	crm.orders	amount	class none, approved (was none, pending)
2027-01-02 13:54:03.341603+00	postgres	review column	crm.orders	card	class user_id, approved (was user_id, pending)
2027-01-02 13:54:03.341662+00	postgres	review column	crm.orders	customer_id	class user_id, approved (was user_id, pending)
2027-01-02 13:54:03.341717+00	postgres	review column	crm.orders	device	class user_id, approved (was user_id, pending)
2027-01-02 13:54:03.341767+00	postgres	review column	crm.orders	email	class email, approved (was email, pending)
2027-01-02 13:54:03.341818+00	postgres	review column	crm.orders	friends	class user_id, approved (was user_id, pending)
2027-01-02 13:54:03.341866+00	postgres	review column	crm.orders	login	class handle, approved (was handle, pending)
2027-01-02 13:54:03.341924+00	postgres	review column	crm.orders	n	class none, approved (was none, pending)
2027-01-02 13:54:03.342484+00	postgres	approved	crm.orders	\N	\N
2027-01-02 13:54:03.348091+00	postgres	grant rows	\N	\N	tenant, all to postgres
2027-01-02 13:54:03.578499+00	postgres	scan	public.accounts	\N	new proposals: 7
2027-01-02 13:54:03.592232+00	postgres	govern	public.accounts	\N	view public.accounts_governed; raw readers postgres
2027-01-02 13:54:03.817088+00	postgres	scan	crm.profiles	\N	new proposals: 8
2027-01-02 13:54:03.823073+00	postgres	review column	crm.profiles	n	class none, pending (was user_id, pending)
2027-01-02 13:54:03.824585+00	postgres	review column	crm.profiles	owner.customer_id	class user_id, pending (was user_id, pending)
2027-01-02 13:54:03.825945+00	postgres	review column	crm.profiles	owner.email	class email, pending (was email, pending)
2027-01-02 13:54:03.827265+00	postgres	review column	crm.profiles	tags.phone	class phone, pending (was phone, pending)
2027-01-02 13:54:03.834937+00	postgres	review column	crm.profiles	n	class none, approved (was none, pending)
2027-01-02 13:54:03.835042+00	postgres	review column	crm.profiles	owner	class free_text, approved (was free_text, pending)
2027-01-02 13:54:03.83811+00	postgres	review column	crm.profiles	owner.customer_id	class user_id, approved (was user_id, pending)
2027-01-02 13:54:03.838191+00	postgres	review column	crm.profiles	owner.email	class email, approved (was email, pending)
2027-01-02 13:54:03.838248+00	postgres	review column	crm.profiles	owner.plan	class none, approved (was none, pending)
2027-01-02 13:54:03.8383+00	postgres	review column	crm.profiles	tags	class phone, approved (was phone, pending)
2027-01-02 13:54:03.83835+00	postgres	review column	crm.profiles	tags.colour	class none, approved (was none, pending)
2027-01-02 13:54:03.838402+00	postgres	review column	crm.profiles	tags.phone	class phone, approved (was phone, pending)
2027-01-02 13:54:03.838946+00	postgres	approved	crm.profiles	\N	\N
2027-01-02 13:54:03.849361+00	postgres	review column	public.accounts	n	class none, pending (was none, pending)
2027-01-02 13:54:03.858567+00	postgres	review column	public.accounts	tenant	class tenant, pending (was none, pending)
2027-01-02 13:54:03.868495+00	postgres	review column	public.accounts	customer_id	class user_id, pending (was user_id, pending)
2027-01-02 13:54:03.875926+00	postgres	review column	public.accounts	email	class email, pending (was email, pending)
2027-01-02 13:54:03.879422+00	postgres	review column	public.accounts	prefs.contact	class email, pending (was email, pending)
2027-01-02 13:54:03.88836+00	postgres	review column	public.accounts	customer_id	class user_id, approved (was user_id, pending)
2027-01-02 13:54:03.888474+00	postgres	review column	public.accounts	email	class email, approved (was email, pending)
2027-01-02 13:54:03.888538+00	postgres	review column	public.accounts	n	class none, approved (was none, pending)
2027-01-02 13:54:03.888592+00	postgres	review column	public.accounts	prefs	class email, approved (was email, pending)
2027-01-02 13:54:03.888643+00	postgres	review column	public.accounts	prefs.contact	class email, approved (was email, pending)
2027-01-02 13:54:03.888706+00	postgres	review column	public.accounts	prefs.theme	class none, approved (was none, pending)
2027-01-02 13:54:03.888759+00	postgres	review column	public.accounts	tenant	class tenant, approved (was tenant, pending)
2027-01-02 13:54:03.889197+00	postgres	approved	public.accounts	\N	\N
2027-01-02 13:54:08.84658+00	postgres	scan	mart.visits	\N	new proposals: 2
2027-01-02 13:54:03.940589+00	steward	review column	crm.customers	ssn	class none, denied (was none, approved)
2027-01-02 13:54:03.954655+00	steward	grant rows	\N	\N	tenant 'acme' to analyst
2027-01-02 13:54:03.95526+00	steward	grant rows	\N	\N	tenant 'bolt' to partner
2027-01-02 13:54:03.95584+00	steward	grant rows	\N	\N	tenant, all to support
2027-01-02 13:54:03.956287+00	steward	grant rows	\N	\N	tenant, all to etl
2027-01-02 13:54:03.960879+00	steward	create row policy	crm.customers	\N	analyst for analyst using true
2027-01-02 13:54:03.974807+00	steward	create row policy	crm.customers	\N	partner for partner using (n < 6)
2027-01-02 13:54:03.976589+00	steward	create row policy	crm.customers	\N	support for support using true
2027-01-02 13:54:03.980876+00	steward	create row policy	crm.customers	\N	etl for etl using true
2027-01-02 13:54:03.983154+00	steward	create row policy	public.accounts	\N	analyst for analyst using true
2027-01-02 13:54:04.001228+00	steward	create row policy	public.accounts	\N	partner for partner using (n < 6)
2027-01-02 13:54:04.005431+00	steward	create row policy	public.accounts	\N	support for support using true
2027-01-02 13:54:04.009741+00	steward	create row policy	public.accounts	\N	etl for etl using true
2027-01-02 13:54:04.014495+00	steward	grant pii	\N	\N	email to support, automatic: answers mail
2027-01-02 13:54:04.014808+00	steward	grant pii	\N	\N	user_id to support until 2077-01-02 13:54:04.014573+00: looks people up
2027-01-02 13:54:04.015057+00	steward	grant pii	\N	\N	user_id to billing, automatic: sends invoices
2027-01-02 13:54:04.015983+00	steward	create recogniser	\N	\N	logins proposes handle for columns '^login$' and values NULL
2027-01-02 13:54:04.017202+00	steward	define term	\N	\N	ARR
2027-01-02 13:54:04.020217+00	steward	annotate	crm.orders	\N	\N
2027-01-02 13:54:04.167919+00	etl	manage	mart.visits	\N	5b18dcff-3299-453c-9b85-d78849555e04
2027-01-02 13:54:04.191584+00	etl	define model	mart.visits	\N	\N
2027-01-02 13:54:04.346697+00	etl	manage	mart.orders	\N	f4bb622c-ddc3-4478-b48b-4ef99e6cf9bc
2027-01-02 13:54:04.357786+00	etl	define model	mart.orders	\N	\N
2027-01-02 13:54:04.500026+00	etl	manage	mart.spend	\N	8521ae9b-8cba-4ec9-8160-73d98cf01bcc
2027-01-02 13:54:04.523555+00	etl	define model	mart.spend	\N	\N
2027-01-02 13:54:04.651543+00	etl	manage	mart.latest	\N	858b8170-107e-4006-bb8e-c08d3872b3dc
2027-01-02 13:54:04.663666+00	etl	define model	mart.latest	\N	\N
2027-01-02 13:54:04.796596+00	etl	manage	mart.accounts	\N	7f645ab3-e8b3-427c-ac8e-b8fca7666ff7
2027-01-02 13:54:04.809325+00	etl	define model	mart.accounts	\N	\N
2027-01-02 13:54:04.958997+00	etl	manage	mart.twice	\N	9a495c46-e984-494a-a699-56c251b7b94b
2027-01-02 13:54:04.97912+00	etl	define model	mart.twice	\N	\N
2027-01-02 13:54:05.109785+00	etl	manage	mart.draft	\N	ee2dbed3-4e5e-4e0d-ab14-d712af19ef7a
2027-01-02 13:54:05.13267+00	etl	define model	mart.draft	\N	\N
2027-01-02 13:54:05.269202+00	etl	manage	mart.on_draft	\N	35faee31-bca4-4ca0-8950-25d3a1c59377
2027-01-02 13:54:05.290994+00	etl	define model	mart.on_draft	\N	\N
2027-01-02 13:54:05.430978+00	etl	manage	mart.sums	\N	9505f6b0-19cf-464e-a5ed-14a81f83351e
2027-01-02 13:54:05.447653+00	etl	define model	mart.sums	\N	\N
2027-01-02 13:54:05.640521+00	etl	manage	mart.owners	\N	5b57bf9f-42d1-4eb9-a0f1-861117b567e7
2027-01-02 13:54:05.66079+00	etl	inherit class	mart.owners	owner	class free_text, inherited from crm.profiles.owner
2027-01-02 13:54:05.661171+00	etl	define model	mart.owners	\N	\N
2027-01-02 13:54:05.83838+00	billing	manage	mart.raw	\N	6c296894-30ea-4c28-8b44-5877165b7c23
2027-01-02 13:54:05.857834+00	billing	inherit class	mart.raw	customer_id	class user_id, inherited from crm.orders.customer_id
2027-01-02 13:54:05.861552+00	billing	define model	mart.raw	\N	\N
2027-01-02 13:54:05.991419+00	late	manage	mart.late	\N	356e4fb1-61ab-4bb5-ac98-ab3f5ad7da64
2027-01-02 13:54:06.013825+00	late	define model	mart.late	\N	\N
2027-01-02 13:54:08.851204+00	postgres	review column	mart.visits	n	class none, pending (was none, pending)
2027-01-02 13:54:08.854925+00	postgres	review column	mart.visits	page	class none, pending (was none, pending)
2027-01-02 13:54:08.870084+00	postgres	review column	mart.visits	n	class none, approved (was none, pending)
2027-01-02 13:54:08.870184+00	postgres	review column	mart.visits	page	class none, approved (was none, pending)
2027-01-02 13:54:08.870577+00	postgres	approved	mart.visits	\N	\N
2027-01-02 13:54:08.900703+00	postgres	scan	mart.orders	\N	new proposals: 8
2027-01-02 13:54:08.905046+00	postgres	review column	mart.orders	n	class none, pending (was none, pending)
2027-01-02 13:54:08.911625+00	postgres	review column	mart.orders	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:54:08.914248+00	postgres	review column	mart.orders	device	class none, pending (was none, pending)
2027-01-02 13:54:08.919857+00	postgres	review column	mart.orders	login	class none, pending (was handle, pending)
2027-01-02 13:54:08.921101+00	postgres	review column	mart.orders	card	class none, pending (was none, pending)
2027-01-02 13:54:08.926989+00	postgres	review column	mart.orders	friends	class none, pending (was none, pending)
2027-01-02 13:54:08.928312+00	postgres	review column	mart.orders	email	class none, pending (was email, pending)
2027-01-02 13:54:08.931473+00	postgres	review column	mart.orders	amount	class none, pending (was none, pending)
2027-01-02 13:54:08.939898+00	postgres	review column	mart.orders	amount	class none, approved (was none, pending)
2027-01-02 13:54:08.939985+00	postgres	review column	mart.orders	card	class none, approved (was none, pending)
2027-01-02 13:54:08.940058+00	postgres	review column	mart.orders	customer_id	class none, approved (was none, pending)
2027-01-02 13:54:08.940116+00	postgres	review column	mart.orders	device	class none, approved (was none, pending)
2027-01-02 13:54:08.940167+00	postgres	review column	mart.orders	email	class none, approved (was none, pending)
2027-01-02 13:54:08.940218+00	postgres	review column	mart.orders	friends	class none, approved (was none, pending)
2027-01-02 13:54:08.940268+00	postgres	review column	mart.orders	login	class none, approved (was none, pending)
2027-01-02 13:54:08.940317+00	postgres	review column	mart.orders	n	class none, approved (was none, pending)
2027-01-02 13:54:08.94066+00	postgres	approved	mart.orders	\N	\N
2027-01-02 13:54:08.956813+00	postgres	scan	mart.spend	\N	new proposals: 3
2027-01-02 13:54:08.958009+00	postgres	review column	mart.spend	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:54:08.961969+00	postgres	review column	mart.spend	device	class none, pending (was none, pending)
2027-01-02 13:54:08.965189+00	postgres	review column	mart.spend	total	class none, pending (was none, pending)
2027-01-02 13:54:08.973094+00	postgres	review column	mart.spend	customer_id	class none, approved (was none, pending)
2027-01-02 13:54:08.973206+00	postgres	review column	mart.spend	device	class none, approved (was none, pending)
2027-01-02 13:54:08.973268+00	postgres	review column	mart.spend	total	class none, approved (was none, pending)
2027-01-02 13:54:08.973621+00	postgres	approved	mart.spend	\N	\N
2027-01-02 13:54:08.992519+00	postgres	scan	mart.latest	\N	new proposals: 3
2027-01-02 13:54:08.995191+00	postgres	review column	mart.latest	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:54:08.998874+00	postgres	review column	mart.latest	device	class none, pending (was none, pending)
2027-01-02 13:54:09.004967+00	postgres	review column	mart.latest	n	class none, pending (was none, pending)
2027-01-02 13:54:09.014334+00	postgres	review column	mart.latest	customer_id	class none, approved (was none, pending)
2027-01-02 13:54:09.014541+00	postgres	review column	mart.latest	device	class none, approved (was none, pending)
2027-01-02 13:54:09.014616+00	postgres	review column	mart.latest	n	class none, approved (was none, pending)
2027-01-02 13:54:09.015081+00	postgres	approved	mart.latest	\N	\N
2027-01-02 13:54:09.049622+00	postgres	scan	mart.accounts	\N	new proposals: 2
2027-01-02 13:54:09.053128+00	postgres	review column	mart.accounts	n	class none, pending (was none, pending)
2027-01-02 13:54:09.055787+00	postgres	review column	mart.accounts	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:54:09.063903+00	postgres	review column	mart.accounts	customer_id	class none, approved (was none, pending)
2027-01-02 13:54:09.063995+00	postgres	review column	mart.accounts	n	class none, approved (was none, pending)
2027-01-02 13:54:09.064485+00	postgres	approved	mart.accounts	\N	\N
2027-01-02 13:54:09.081039+00	postgres	scan	mart.twice	\N	new proposals: 3
2027-01-02 13:54:09.083758+00	postgres	review column	mart.twice	n	class none, pending (was none, pending)
2027-01-02 13:54:09.086864+00	postgres	review column	mart.twice	customer_id	class user_id, pending (was user_id, pending)
2027-01-02 13:54:09.090154+00	postgres	review column	mart.twice	device	class none, pending (was none, pending)
2027-01-02 13:54:09.095883+00	postgres	review column	mart.twice	customer_id	class user_id, approved (was user_id, pending)
2027-01-02 13:54:09.095983+00	postgres	review column	mart.twice	device	class none, approved (was none, pending)
2027-01-02 13:54:09.096045+00	postgres	review column	mart.twice	n	class none, approved (was none, pending)
2027-01-02 13:54:09.096409+00	postgres	approved	mart.twice	\N	\N
2027-01-02 13:54:09.112072+00	postgres	scan	mart.on_draft	\N	new proposals: 2
2027-01-02 13:54:09.114356+00	postgres	review column	mart.on_draft	n	class none, pending (was none, pending)
2027-01-02 13:54:09.119166+00	postgres	review column	mart.on_draft	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:54:09.122358+00	postgres	review column	mart.on_draft	customer_id	class none, approved (was none, pending)
2027-01-02 13:54:09.122459+00	postgres	review column	mart.on_draft	n	class none, approved (was none, pending)
2027-01-02 13:54:09.122786+00	postgres	approved	mart.on_draft	\N	\N
2027-01-02 13:54:09.138765+00	postgres	scan	mart.sums	\N	new proposals: 2
2027-01-02 13:54:09.140106+00	postgres	review column	mart.sums	n	class none, pending (was none, pending)
2027-01-02 13:54:09.143548+00	postgres	review column	mart.sums	next	class none, pending (was none, pending)
2027-01-02 13:54:09.14971+00	postgres	review column	mart.sums	n	class none, approved (was none, pending)
2027-01-02 13:54:09.1498+00	postgres	review column	mart.sums	next	class none, approved (was none, pending)
2027-01-02 13:54:09.150205+00	postgres	approved	mart.sums	\N	\N
2027-01-02 13:54:09.165587+00	postgres	scan	mart.owners	\N	new proposals: 1
2027-01-02 13:54:09.166919+00	postgres	review column	mart.owners	n	class none, pending (was none, pending)
2027-01-02 13:54:09.170873+00	postgres	review column	mart.owners	owner	class none, pending (was free_text, pending)
2027-01-02 13:54:09.176768+00	postgres	review column	mart.owners	n	class none, approved (was none, pending)
2027-01-02 13:54:09.176858+00	postgres	review column	mart.owners	owner	class none, approved (was none, pending)
2027-01-02 13:54:09.177183+00	postgres	approved	mart.owners	\N	\N
2027-01-02 13:54:09.196018+00	postgres	scan	mart.raw	\N	new proposals: 1
2027-01-02 13:54:09.197317+00	postgres	review column	mart.raw	n	class none, pending (was none, pending)
2027-01-02 13:54:09.199647+00	postgres	review column	mart.raw	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:54:09.212331+00	postgres	review column	mart.raw	customer_id	class none, approved (was none, pending)
2027-01-02 13:54:09.212451+00	postgres	review column	mart.raw	n	class none, approved (was none, pending)
2027-01-02 13:54:09.212793+00	postgres	approved	mart.raw	\N	\N
2027-01-02 13:54:09.224675+00	postgres	scan	mart.late	\N	new proposals: 2
2027-01-02 13:54:09.229588+00	postgres	review column	mart.late	n	class none, pending (was none, pending)
2027-01-02 13:54:09.231087+00	postgres	review column	mart.late	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:54:09.235405+00	postgres	review column	mart.late	customer_id	class none, approved (was none, pending)
2027-01-02 13:54:09.235508+00	postgres	review column	mart.late	n	class none, approved (was none, pending)
2027-01-02 13:54:09.235836+00	postgres	approved	mart.late	\N	\N
2027-01-02 13:54:09.307882+00	postgres	scan	mart.first_orders	\N	new proposals: 2
2027-01-02 13:54:09.311158+00	postgres	review column	mart.first_orders	n	class none, pending (was none, pending)
2027-01-02 13:54:09.314716+00	postgres	review column	mart.first_orders	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:54:09.318352+00	postgres	review column	mart.first_orders	customer_id	class none, approved (was none, pending)
2027-01-02 13:54:09.318458+00	postgres	review column	mart.first_orders	n	class none, approved (was none, pending)
2027-01-02 13:54:09.319562+00	postgres	approved	mart.first_orders	\N	\N
2027-01-02 13:54:11.579858+00	postgres	revoke pii	\N	\N	user_id from billing
2027-01-02 13:54:11.582537+00	postgres	grant pii	\N	\N	user_id to late, automatic: came later
\.


--
-- Data for Name: iceberg_namespace_properties; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.iceberg_namespace_properties (catalog_name, namespace, property_key, property_value) FROM stdin;
lake	crm	exists	true
lake	mart	exists	true
\.


--
-- Data for Name: iceberg_tables; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.iceberg_tables (catalog_name, table_namespace, table_name, metadata_location, previous_metadata_location, iceberg_type) FROM stdin;
lake	mart	raw	file:///proc/self/cwd/warehouse/mart/raw-6c296894-30ea-4c28-8b44-5877165b7c23/metadata/00002-f5f373bf-0fde-4d75-94fd-2791b06f77c4.metadata.json	file:///proc/self/cwd/warehouse/mart/raw-6c296894-30ea-4c28-8b44-5877165b7c23/metadata/00001-0f59c893-1fdb-42fe-a41a-6c62f72af433.metadata.json	TABLE
lake	mart	owners	file:///proc/self/cwd/warehouse/mart/owners-5b57bf9f-42d1-4eb9-a0f1-861117b567e7/metadata/00001-4b3d54b7-5a81-4eda-9e55-270d5a56fe4c.metadata.json	file:///proc/self/cwd/warehouse/mart/owners-5b57bf9f-42d1-4eb9-a0f1-861117b567e7/metadata/00000-a3a1e2d6-d6cc-4c62-9b18-9e4e86280e38.metadata.json	TABLE
lake	crm	profiles	file:///proc/self/cwd/warehouse/crm/profiles/metadata/00001-e3522bce-39e1-4f46-b26d-2b4e7e038328.metadata.json	file:///proc/self/cwd/warehouse/crm/profiles/metadata/00000-bbda79bc-6ca7-4269-ba6e-f119461336d6.metadata.json	TABLE
lake	crm	customers	file:///proc/self/cwd/warehouse/crm/customers-da075bb2-ba30-4dd1-a72e-431dfc7cc2ea/metadata/00001-76b640f2-09ae-4bc1-877a-31ae0f7bfd10.metadata.json	file:///proc/self/cwd/warehouse/crm/customers-da075bb2-ba30-4dd1-a72e-431dfc7cc2ea/metadata/00000-7431c3e4-05b9-4078-8ff2-64ae642fe47e.metadata.json	TABLE
lake	mart	latest	file:///proc/self/cwd/warehouse/mart/latest-858b8170-107e-4006-bb8e-c08d3872b3dc/metadata/00002-03788415-351c-4488-b7e1-1b623c5eedf4.metadata.json	file:///proc/self/cwd/warehouse/mart/latest-858b8170-107e-4006-bb8e-c08d3872b3dc/metadata/00001-e2bad278-28dd-4ab5-98fd-a09caea45cd5.metadata.json	TABLE
lake	crm	orders	file:///proc/self/cwd/warehouse/crm/orders-ce9d1fa6-86e0-4ec1-b129-dd9da51b1673/metadata/00002-2aaf0cfb-ee5f-4b0a-ad2f-289c851638bd.metadata.json	file:///proc/self/cwd/warehouse/crm/orders-ce9d1fa6-86e0-4ec1-b129-dd9da51b1673/metadata/00001-2b78adb6-9519-466f-b8d5-a5055b1ba652.metadata.json	TABLE
lake	mart	visits	file:///proc/self/cwd/warehouse/mart/visits-5b18dcff-3299-453c-9b85-d78849555e04/metadata/00002-3e0f72d4-5c6c-440b-99a4-0d062f55db46.metadata.json	file:///proc/self/cwd/warehouse/mart/visits-5b18dcff-3299-453c-9b85-d78849555e04/metadata/00001-4a2786a9-5004-4007-9330-bde35ef42ec3.metadata.json	TABLE
lake	mart	orders	file:///proc/self/cwd/warehouse/mart/orders-f4bb622c-ddc3-4478-b48b-4ef99e6cf9bc/metadata/00002-b29ac330-2dce-405a-a373-7263202ad2e0.metadata.json	file:///proc/self/cwd/warehouse/mart/orders-f4bb622c-ddc3-4478-b48b-4ef99e6cf9bc/metadata/00001-1dca089d-ad34-47d1-85e0-7a9392620ca7.metadata.json	TABLE
lake	mart	spend	file:///proc/self/cwd/warehouse/mart/spend-8521ae9b-8cba-4ec9-8160-73d98cf01bcc/metadata/00002-342fcea5-72e6-44e6-a3a5-9064a447e968.metadata.json	file:///proc/self/cwd/warehouse/mart/spend-8521ae9b-8cba-4ec9-8160-73d98cf01bcc/metadata/00001-f5142797-a5a7-4856-9e5f-5061d7495fe4.metadata.json	TABLE
lake	mart	accounts	file:///proc/self/cwd/warehouse/mart/accounts-7f645ab3-e8b3-427c-ac8e-b8fca7666ff7/metadata/00002-8a16c415-0917-4402-8e19-1d0cee38df6a.metadata.json	file:///proc/self/cwd/warehouse/mart/accounts-7f645ab3-e8b3-427c-ac8e-b8fca7666ff7/metadata/00001-361a4440-fb47-4d2c-9059-41e825b1a156.metadata.json	TABLE
lake	mart	twice	file:///proc/self/cwd/warehouse/mart/twice-9a495c46-e984-494a-a699-56c251b7b94b/metadata/00002-fe99d181-dc1d-4388-a574-0cedf9077dd0.metadata.json	file:///proc/self/cwd/warehouse/mart/twice-9a495c46-e984-494a-a699-56c251b7b94b/metadata/00001-87363e0f-d895-4e54-8c2d-8ff207bb2f29.metadata.json	TABLE
lake	mart	draft	file:///proc/self/cwd/warehouse/mart/draft-ee2dbed3-4e5e-4e0d-ab14-d712af19ef7a/metadata/00002-0cc4fe9a-5cfb-4bf4-8707-cf14cecdf53d.metadata.json	file:///proc/self/cwd/warehouse/mart/draft-ee2dbed3-4e5e-4e0d-ab14-d712af19ef7a/metadata/00001-e9328167-29a6-4528-ad16-8885b396725a.metadata.json	TABLE
lake	mart	on_draft	file:///proc/self/cwd/warehouse/mart/on_draft-35faee31-bca4-4ca0-8950-25d3a1c59377/metadata/00002-c5653c85-fceb-4104-a472-187d19315424.metadata.json	file:///proc/self/cwd/warehouse/mart/on_draft-35faee31-bca4-4ca0-8950-25d3a1c59377/metadata/00001-c39805a1-2295-4efb-a933-2a80a113e10a.metadata.json	TABLE
lake	mart	sums	file:///proc/self/cwd/warehouse/mart/sums-9505f6b0-19cf-464e-a5ed-14a81f83351e/metadata/00002-37e55b4d-5aeb-42ab-92b9-bb8807a13f04.metadata.json	file:///proc/self/cwd/warehouse/mart/sums-9505f6b0-19cf-464e-a5ed-14a81f83351e/metadata/00001-0b7f9f83-fe26-4f14-9fc1-e9a458b79d3c.metadata.json	TABLE
lake	mart	late	file:///proc/self/cwd/warehouse/mart/late-356e4fb1-61ab-4bb5-ac98-ab3f5ad7da64/metadata/00002-104cbe07-5a81-41af-b3f1-24cefa1f4338.metadata.json	file:///proc/self/cwd/warehouse/mart/late-356e4fb1-61ab-4bb5-ac98-ab3f5ad7da64/metadata/00001-4971196a-220f-4886-bcc1-3891c058af52.metadata.json	TABLE
\.


--
-- Data for Name: jobs; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.jobs (name, owner, cron, time_zone, command, paused, home, next_run_at) FROM stdin;
leap day	steward	0 0 29 2 *	UTC	SELECT 1	f	1:eb34d7618866e681:00000001:16394:16799	2028-02-29 00:00:00+00
model mart.spend	etl	0 0 29 2 *	UTC	CALL weir.run('mart.spend')	f	1:eb34d7618866e681:00000001:16394:16799	2028-02-29 00:00:00+00
\.


--
-- Data for Name: join_usage; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.join_usage (relation, other, columns, other_columns, day, uses) FROM stdin;
\.


--
-- Data for Name: managed_tables; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.managed_tables (relation, identity) FROM stdin;
crm.customers	da075bb2-ba30-4dd1-a72e-431dfc7cc2ea
crm.orders	ce9d1fa6-86e0-4ec1-b129-dd9da51b1673
mart.visits	5b18dcff-3299-453c-9b85-d78849555e04
mart.orders	f4bb622c-ddc3-4478-b48b-4ef99e6cf9bc
mart.spend	8521ae9b-8cba-4ec9-8160-73d98cf01bcc
mart.latest	858b8170-107e-4006-bb8e-c08d3872b3dc
mart.accounts	7f645ab3-e8b3-427c-ac8e-b8fca7666ff7
mart.twice	9a495c46-e984-494a-a699-56c251b7b94b
mart.draft	ee2dbed3-4e5e-4e0d-ab14-d712af19ef7a
mart.on_draft	35faee31-bca4-4ca0-8950-25d3a1c59377
mart.sums	9505f6b0-19cf-464e-a5ed-14a81f83351e
mart.owners	5b57bf9f-42d1-4eb9-a0f1-861117b567e7
mart.raw	6c296894-30ea-4c28-8b44-5877165b7c23
mart.late	356e4fb1-61ab-4bb5-ac98-ab3f5ad7da64
\.


--
-- Data for Name: model_definitions; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.model_definitions (target, name, version, definition, search_path, time_zone, deparsed, views, identity, filled_by, needs_scan, checked, succeeded_at, changed_at, failing) FROM stdin;
mart.latest	mart.latest	1	{"mode": "merge", "name": "mart.latest", "query": "SELECT customer_id, device, n FROM mart.orders", "server": "lake", "retries": 2, "unique_key": ["customer_id", "device"], "allow_masked": false, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT customer_id,\n    device,\n    n\n   FROM mart.orders	1899914b932bd37a50b983c5e7c90ae93b	858b8170-107e-4006-bb8e-c08d3872b3dc	etl	f	{"run": "3534c40f-8218-4b31-ab45-fefee1d44e31", "held": "8", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "etl", "cursor": ["n", "integer", "merge"], "inputs": "6debc2aa6644e31bc1d49e4c5ea196ea", "doubted": 0, "earlier": "12", "formula": "de8ad89a750df3902a9c3a4a4a8d6afd", "version": 1, "checksum": "24067350000752902", "comparable": null}	2027-01-02 13:54:10.39689+00	2027-01-02 13:54:10.39689+00	f
mart.accounts	mart.accounts	1	{"mode": "replace", "name": "mart.accounts", "query": "SELECT n, customer_id FROM public.accounts_governed", "server": "lake", "retries": 2, "allow_masked": true, "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id\n   FROM public.accounts_governed	1899914b932bd37a50b983c5e7c90ae93b	7f645ab3-e8b3-427c-ac8e-b8fca7666ff7	etl	f	{"run": "9faad8ad-b6dc-4122-a31e-9adb4318a431", "held": "8", "clock": [null, "UTC"], "owner": "etl", "cursor": [null, null, "replace"], "inputs": null, "formula": "ce1cd07d659de7e224ce8a70f4a0283b", "version": 1, "comparable": null}	2027-01-02 13:54:10.535542+00	2027-01-02 13:54:10.535542+00	f
mart.twice	mart.twice	1	{"mode": "replace", "name": "mart.twice", "query": "SELECT n, customer_id, device FROM crm.customers", "server": "lake", "retries": 2, "allow_masked": true, "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id,\n    device\n   FROM crm.customers	1899914b932bd37a50b983c5e7c90ae93b	9a495c46-e984-494a-a699-56c251b7b94b	etl	f	{"run": "31c3c9de-8ac3-4ea2-84ec-271d036ce807", "held": "8", "clock": [null, "UTC"], "owner": "etl", "cursor": [null, null, "replace"], "inputs": null, "formula": "0dc1302c9437c267b2abc5e903f7cb61", "version": 1, "comparable": null}	2027-01-02 13:54:10.653813+00	2027-01-02 13:54:10.653813+00	f
mart.draft	mart.draft	1	{"mode": "append", "name": "mart.draft", "query": "SELECT n, customer_id FROM crm.orders", "server": "lake", "retries": 2, "allow_masked": true, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id\n   FROM crm.orders	1899914b932bd37a50b983c5e7c90ae93b	ee2dbed3-4e5e-4e0d-ab14-d712af19ef7a	etl	f	{"run": "14e1a1bd-c46c-4734-b274-424cae98cc31", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": "12", "formula": "8eaa2456d8ae42707af63f9f69ea492a", "version": 1, "checksum": "1663017716500", "comparable": ["n", "customer_id"]}	2027-01-02 13:54:10.90454+00	2027-01-02 13:54:10.770461+00	f
mart.on_draft	mart.on_draft	1	{"mode": "append", "name": "mart.on_draft", "query": "TABLE mart.draft", "server": "lake", "retries": 2, "allow_masked": false, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id\n   FROM mart.draft	1899914b932bd37a50b983c5e7c90ae93b	35faee31-bca4-4ca0-8950-25d3a1c59377	etl	f	{"run": "ea86738c-a680-4483-9c5c-ae76612eadfd", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": "e85584254d0f0527524b2e859961766b", "doubted": 0, "earlier": "12", "formula": "c0b732fae0e0e09060dcf6e5021c0908", "version": 1, "checksum": "1663017716500", "comparable": ["n", "customer_id"]}	2027-01-02 13:54:10.987225+00	2027-01-02 13:54:10.987225+00	f
mart.visits	mart.visits	1	{"mode": "append", "name": "mart.visits", "query": "TABLE public.visits", "server": "lake", "retries": 2, "allow_masked": false, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    page\n   FROM public.visits	1899914b932bd37a50b983c5e7c90ae93b	5b18dcff-3299-453c-9b85-d78849555e04	etl	f	{"run": "5ffce395-6b34-4f45-9d7d-36fc63c202e6", "held": "4", "mark": "3", "clock": [null, "UTC"], "count": 4, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": "772b28ce6134aa8388a64842e3a3b18f", "doubted": 0, "earlier": "2", "formula": "10362351ddc92025bfeba76a03e6a3df", "version": 1, "checksum": "63352332598", "comparable": ["n", "page"]}	2027-01-02 13:54:09.439531+00	2027-01-02 13:54:09.439531+00	f
mart.orders	mart.orders	1	{"mode": "append", "name": "mart.orders", "query": "TABLE crm.orders", "server": "lake", "retries": 2, "allow_masked": true, "partition_by": "truncate(1000, customer_id)", "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id,\n    device,\n    login,\n    card,\n    friends,\n    email,\n    amount\n   FROM crm.orders	1899914b932bd37a50b983c5e7c90ae93b	f4bb622c-ddc3-4478-b48b-4ef99e6cf9bc	etl	f	{"run": "9424741d-9332-4a2e-bf95-01f582a4facf", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": "12", "formula": "75fd308ca1bef5c73af8f85dd94cef0b", "version": 1, "checksum": "1663017716500", "comparable": ["n", "customer_id", "device", "login", "card", "friends", "email", "amount"]}	2027-01-02 13:54:10.239979+00	2027-01-02 13:54:09.722598+00	f
mart.spend	mart.spend	1	{"mode": "replace", "name": "mart.spend", "query": "SELECT customer_id, device, sum(amount) AS total FROM mart.orders GROUP BY 1, 2", "server": "lake", "retries": 2, "schedule": "0 0 29 2 *", "allow_masked": false, "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT customer_id,\n    device,\n    sum(amount) AS total\n   FROM mart.orders\n  GROUP BY customer_id, device	1899914b932bd37a50b983c5e7c90ae93b	8521ae9b-8cba-4ec9-8160-73d98cf01bcc	etl	f	{"run": "8b8957b6-a3dc-4177-805c-0217689ac32f", "held": "8", "clock": [null, "UTC"], "owner": "etl", "cursor": [null, null, "replace"], "inputs": "f55f0abe3fc426cc11703e62dac20d8f", "formula": "33907df3ab8b4dfcd96dd660cae68cd2", "version": 1, "comparable": null}	2027-01-02 13:54:10.05603+00	2027-01-02 13:54:10.05603+00	f
mart.sums	mart.sums	1	{"mode": "append", "name": "mart.sums", "query": "SELECT n, customer_id + 1 AS next FROM crm.orders", "server": "lake", "retries": 2, "allow_masked": true, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    (customer_id + 1) AS next\n   FROM crm.orders	1899914b932bd37a50b983c5e7c90ae93b	9505f6b0-19cf-464e-a5ed-14a81f83351e	etl	f	{"run": "02d2b3f3-855e-48d8-b24d-eca74386037f", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": "12", "formula": "f39f6aad599cc83ed8dc86eaa7d52098", "version": 1, "checksum": "1663017716500", "comparable": ["n", "next"]}	2027-01-02 13:54:11.17216+00	2027-01-02 13:54:11.17216+00	f
mart.owners	mart.owners	1	{"mode": "append", "name": "mart.owners", "query": "SELECT n, owner FROM crm.profiles", "server": "lake", "retries": 2, "allow_masked": true, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    owner\n   FROM crm.profiles	1899914b932bd37a50b983c5e7c90ae93b	5b57bf9f-42d1-4eb9-a0f1-861117b567e7	etl	f	{"run": "858f0c73-2a7f-48f7-b204-f03e429a49d5", "held": "4", "mark": "3", "clock": [null, "UTC"], "count": 4, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": null, "formula": "375abf5e107c81cad4cf9681d5755f8c", "version": 1, "checksum": "47514253408", "comparable": ["n", "owner"]}	2027-01-02 13:54:11.313115+00	2027-01-02 13:54:08.123013+00	f
mart.raw	mart.raw	1	{"mode": "append", "name": "mart.raw", "query": "SELECT n, customer_id FROM crm.orders", "server": "lake", "retries": 2, "allow_masked": true, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id\n   FROM crm.orders	1899914b932bd37a50b983c5e7c90ae93b	6c296894-30ea-4c28-8b44-5877165b7c23	billing	f	{"run": "21854334-0664-44b0-a7c1-20fd468040b0", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "billing", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": "12", "formula": "8eaa2456d8ae42707af63f9f69ea492a", "version": 1, "checksum": "1663017716500", "comparable": ["n", "customer_id"]}	2027-01-02 13:54:11.46115+00	2027-01-02 13:54:11.46115+00	f
mart.late	mart.late	1	{"mode": "append", "name": "mart.late", "query": "SELECT n, customer_id FROM crm.orders", "server": "lake", "retries": 2, "allow_masked": true, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id\n   FROM crm.orders	1899914b932bd37a50b983c5e7c90ae93b	356e4fb1-61ab-4bb5-ac98-ab3f5ad7da64	late	f	{"run": "b718d6a8-82d0-4cf5-a636-bce9e61f15f3", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "late", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": "12", "formula": "8eaa2456d8ae42707af63f9f69ea492a", "version": 1, "checksum": "1663017716500", "comparable": ["n", "customer_id"]}	2027-01-02 13:54:11.57222+00	2027-01-02 13:54:11.57222+00	f
\.


--
-- Data for Name: model_inputs; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.model_inputs (target, target_column, source, source_column, kind) FROM stdin;
mart.visits	page	public.visits	page	copied
mart.visits	n	public.visits	n	copied
mart.visits	\N	public.visits	\N	reads
mart.orders	amount	crm.orders	amount	copied
mart.orders	friends	crm.orders	friends	copied
mart.orders	card	crm.orders	card	copied
mart.orders	\N	crm.orders	\N	reads
mart.orders	customer_id	crm.orders	customer_id	copied
mart.orders	device	crm.orders	device	copied
mart.orders	email	crm.orders	email	copied
mart.orders	login	crm.orders	login	copied
mart.orders	n	crm.orders	n	copied
mart.spend	\N	mart.orders	\N	reads
mart.spend	total	mart.orders	amount	derived
mart.spend	device	mart.orders	device	copied
mart.spend	customer_id	mart.orders	customer_id	copied
mart.latest	customer_id	mart.orders	customer_id	copied
mart.latest	\N	mart.orders	\N	reads
mart.latest	device	mart.orders	device	copied
mart.latest	n	mart.orders	n	copied
mart.accounts	\N	public.accounts	\N	reads
mart.accounts	\N	public.accounts_governed	\N	reads
mart.accounts	customer_id	public.accounts	customer_id	copied
mart.accounts	n	public.accounts	n	copied
mart.twice	\N	crm.customers	\N	reads
mart.twice	customer_id	crm.customers	customer_id	copied
mart.twice	n	crm.customers	n	copied
mart.twice	device	crm.customers	device	copied
mart.draft	n	crm.orders	n	copied
mart.draft	\N	crm.orders	\N	reads
mart.draft	customer_id	crm.orders	customer_id	copied
mart.on_draft	\N	mart.draft	\N	reads
mart.on_draft	n	mart.draft	n	copied
mart.on_draft	customer_id	mart.draft	customer_id	copied
mart.sums	\N	crm.orders	\N	reads
mart.sums	n	crm.orders	n	copied
mart.sums	next	crm.orders	customer_id	derived
mart.owners	owner	crm.profiles	owner	copied
mart.owners	\N	crm.profiles	\N	reads
mart.owners	n	crm.profiles	n	copied
mart.raw	\N	crm.orders	\N	reads
mart.raw	n	crm.orders	n	copied
mart.raw	customer_id	crm.orders	customer_id	copied
mart.late	n	crm.orders	n	copied
mart.late	\N	crm.orders	\N	reads
mart.late	customer_id	crm.orders	customer_id	copied
\.


--
-- Data for Name: pii_grants; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.pii_grants (role, class, automatic, expires_at, reason) FROM stdin;
support	email	t	\N	answers mail
support	user_id	f	2077-01-02 13:54:04.014573+00	looks people up
late	user_id	t	\N	came later
\.


--
-- Data for Name: recognisers; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.recognisers (name, class, column_pattern, value_pattern) FROM stdin;
logins	handle	^login$	\N
\.


--
-- Data for Name: review_requests; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.review_requests (relation, requested_by, reason, requested_at) FROM stdin;
\.


--
-- Data for Name: row_grants; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.row_grants (role, class, all_rows, value, expires_at) FROM stdin;
postgres	tenant	t		\N
analyst	tenant	f	acme	\N
partner	tenant	f	bolt	\N
support	tenant	t		\N
etl	tenant	t		\N
\.


--
-- Data for Name: row_policies; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.row_policies (relation, name, role, using_expr, attnames) FROM stdin;
crm.customers	analyst	analyst	true	{}
crm.customers	partner	partner	(n < 6)	{n}
crm.customers	support	support	true	{}
crm.customers	etl	etl	true	{}
public.accounts	analyst	analyst	true	{}
public.accounts	partner	partner	(n < 6)	{n}
public.accounts	support	support	true	{}
public.accounts	etl	etl	true	{}
\.


--
-- Data for Name: secrets; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.secrets (reference, server, role, option, value, server_options) FROM stdin;
weir-secret:1:733bd4de-ef38-4483-a16e-f89792b6247f	events	-	password	reader-secret	{url=@CLICKHOUSE@}
\.


--
-- Data for Name: table_homes; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.table_homes (identity, home) FROM stdin;
da075bb2-ba30-4dd1-a72e-431dfc7cc2ea	1:eb34d7618866e681:00000001:16394:16799
ce9d1fa6-86e0-4ec1-b129-dd9da51b1673	1:eb34d7618866e681:00000001:16394:16799
5b18dcff-3299-453c-9b85-d78849555e04	1:eb34d7618866e681:00000001:16394:16799
f4bb622c-ddc3-4478-b48b-4ef99e6cf9bc	1:eb34d7618866e681:00000001:16394:16799
8521ae9b-8cba-4ec9-8160-73d98cf01bcc	1:eb34d7618866e681:00000001:16394:16799
858b8170-107e-4006-bb8e-c08d3872b3dc	1:eb34d7618866e681:00000001:16394:16799
7f645ab3-e8b3-427c-ac8e-b8fca7666ff7	1:eb34d7618866e681:00000001:16394:16799
9a495c46-e984-494a-a699-56c251b7b94b	1:eb34d7618866e681:00000001:16394:16799
ee2dbed3-4e5e-4e0d-ab14-d712af19ef7a	1:eb34d7618866e681:00000001:16394:16799
35faee31-bca4-4ca0-8950-25d3a1c59377	1:eb34d7618866e681:00000001:16394:16799
9505f6b0-19cf-464e-a5ed-14a81f83351e	1:eb34d7618866e681:00000001:16394:16799
5b57bf9f-42d1-4eb9-a0f1-861117b567e7	1:eb34d7618866e681:00000001:16394:16799
6c296894-30ea-4c28-8b44-5877165b7c23	1:eb34d7618866e681:00000001:16394:16799
356e4fb1-61ab-4bb5-ac98-ab3f5ad7da64	1:eb34d7618866e681:00000001:16394:16799
\.


--
-- Data for Name: table_usage; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.table_usage (relation, day, reads) FROM stdin;
\.


--
-- Data for Name: view_schemas; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.view_schemas (table_schema, view_schema) FROM stdin;
mart	mart_views
\.


--
-- Name: accounts accounts_pkey; Type: CONSTRAINT; Schema: public; Owner: postgres
--

ALTER TABLE ONLY public.accounts
    ADD CONSTRAINT accounts_pkey PRIMARY KEY (n);


--
-- Name: accounts; Type: ROW SECURITY; Schema: public; Owner: postgres
--

ALTER TABLE public.accounts ENABLE ROW LEVEL SECURITY;

--
-- Name: accounts weir_raw_readers; Type: POLICY; Schema: public; Owner: postgres
--

CREATE POLICY weir_raw_readers ON public.accounts TO postgres, pg_read_all_data, pg_write_all_data USING (true);


--
-- Name: accounts weir_rows; Type: POLICY; Schema: public; Owner: postgres
--

CREATE POLICY weir_rows ON public.accounts USING ((((( SELECT weir.granted_values('public.accounts'::regclass, 'tenant'::text) AS granted_values) IS NULL) OR (tenant = ANY (( SELECT weir.granted_values('public.accounts'::regclass, 'tenant'::text) AS granted_values)::text[]))) AND (
CASE
    WHEN ( SELECT weir.policy_applies('public.accounts'::regclass, 'analyst'::text) AS policy_applies) THEN true
    ELSE false
END OR
CASE
    WHEN ( SELECT weir.policy_applies('public.accounts'::regclass, 'etl'::text) AS policy_applies) THEN true
    ELSE false
END OR
CASE
    WHEN ( SELECT weir.policy_applies('public.accounts'::regclass, 'partner'::text) AS policy_applies) THEN (n < 6)
    ELSE false
END OR
CASE
    WHEN ( SELECT weir.policy_applies('public.accounts'::regclass, 'support'::text) AS policy_applies) THEN true
    ELSE false
END)));


--
-- Name: SCHEMA crm; Type: ACL; Schema: -; Owner: postgres
--

GRANT USAGE ON SCHEMA crm TO PUBLIC;


--
-- Name: SCHEMA mart; Type: ACL; Schema: -; Owner: postgres
--

GRANT USAGE ON SCHEMA mart TO PUBLIC;
GRANT CREATE ON SCHEMA mart TO etl;
GRANT CREATE ON SCHEMA mart TO billing;
GRANT CREATE ON SCHEMA mart TO late;


--
-- Name: SCHEMA mart_views; Type: ACL; Schema: -; Owner: postgres
--

GRANT USAGE ON SCHEMA mart_views TO PUBLIC;


--
-- Name: FOREIGN SERVER lake; Type: ACL; Schema: -; Owner: postgres
--

GRANT ALL ON FOREIGN SERVER lake TO etl;
GRANT ALL ON FOREIGN SERVER lake TO billing;
GRANT ALL ON FOREIGN SERVER lake TO late;


--
-- Name: TABLE customers; Type: ACL; Schema: crm; Owner: postgres
--

GRANT SELECT ON TABLE crm.customers TO PUBLIC;


--
-- Name: TABLE orders; Type: ACL; Schema: crm; Owner: postgres
--

GRANT SELECT ON TABLE crm.orders TO PUBLIC;


--
-- Name: TABLE profiles; Type: ACL; Schema: crm; Owner: postgres
--

GRANT SELECT ON TABLE crm.profiles TO PUBLIC;


--
-- Name: TABLE accounts; Type: ACL; Schema: mart; Owner: etl
--

GRANT SELECT ON TABLE mart.accounts TO PUBLIC;


--
-- Name: TABLE draft; Type: ACL; Schema: mart; Owner: etl
--

GRANT SELECT ON TABLE mart.draft TO PUBLIC;


--
-- Name: TABLE first_orders; Type: ACL; Schema: mart; Owner: postgres
--

GRANT SELECT ON TABLE mart.first_orders TO PUBLIC;


--
-- Name: TABLE late; Type: ACL; Schema: mart; Owner: late
--

GRANT SELECT ON TABLE mart.late TO PUBLIC;


--
-- Name: TABLE latest; Type: ACL; Schema: mart; Owner: etl
--

GRANT SELECT ON TABLE mart.latest TO PUBLIC;


--
-- Name: TABLE on_draft; Type: ACL; Schema: mart; Owner: etl
--

GRANT SELECT ON TABLE mart.on_draft TO PUBLIC;


--
-- Name: TABLE orders; Type: ACL; Schema: mart; Owner: etl
--

GRANT SELECT ON TABLE mart.orders TO PUBLIC;


--
-- Name: TABLE owners; Type: ACL; Schema: mart; Owner: etl
--

GRANT SELECT ON TABLE mart.owners TO PUBLIC;


--
-- Name: TABLE raw; Type: ACL; Schema: mart; Owner: billing
--

GRANT SELECT ON TABLE mart.raw TO PUBLIC;


--
-- Name: TABLE spend; Type: ACL; Schema: mart; Owner: etl
--

GRANT SELECT ON TABLE mart.spend TO PUBLIC;


--
-- Name: TABLE sums; Type: ACL; Schema: mart; Owner: etl
--

GRANT SELECT ON TABLE mart.sums TO PUBLIC;


--
-- Name: TABLE twice; Type: ACL; Schema: mart; Owner: etl
--

GRANT SELECT ON TABLE mart.twice TO PUBLIC;


--
-- Name: TABLE visits; Type: ACL; Schema: mart; Owner: etl
--

GRANT SELECT ON TABLE mart.visits TO PUBLIC;


--
-- Name: TABLE accounts; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.accounts TO PUBLIC;


--
-- Name: TABLE draft; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.draft TO PUBLIC;


--
-- Name: TABLE first_orders; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.first_orders TO PUBLIC;


--
-- Name: TABLE late; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.late TO PUBLIC;


--
-- Name: TABLE latest; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.latest TO PUBLIC;


--
-- Name: TABLE on_draft; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.on_draft TO PUBLIC;


--
-- Name: TABLE orders; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.orders TO PUBLIC;


--
-- Name: TABLE owners; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.owners TO PUBLIC;


--
-- Name: TABLE raw; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.raw TO PUBLIC;


--
-- Name: TABLE spend; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.spend TO PUBLIC;


--
-- Name: TABLE sums; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.sums TO PUBLIC;


--
-- Name: TABLE twice; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.twice TO PUBLIC;


--
-- Name: TABLE visits; Type: ACL; Schema: mart_views; Owner: postgres
--

GRANT SELECT ON TABLE mart_views.visits TO PUBLIC;


--
-- Name: TABLE accounts_governed; Type: ACL; Schema: public; Owner: postgres
--

REVOKE ALL ON TABLE public.accounts_governed FROM postgres;
GRANT INSERT,REFERENCES,DELETE,TRIGGER,TRUNCATE,UPDATE ON TABLE public.accounts_governed TO postgres;
GRANT SELECT ON TABLE public.accounts_governed TO postgres WITH GRANT OPTION;
GRANT SELECT ON TABLE public.accounts_governed TO PUBLIC;


--
-- Name: TABLE visits; Type: ACL; Schema: public; Owner: postgres
--

GRANT SELECT ON TABLE public.visits TO PUBLIC;


--
-- PostgreSQL database dump complete
--


