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
    password 'weir-secret:1:db2dcad7-68b1-4e8a-80b4-0ad1e37fb262',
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
    snapshot_id '1842248341617327944',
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
crm.customers	approved	2fb5c270-510c-4755-87b6-7cde6f95973d	{1,2,3,4,5,6,7}	7	t	\N	\N	2027-01-02 13:28:39.974014+00
crm.orders	approved	554c040b-77bd-45f3-82d5-1fa3aa3240f3	{1,2,3,4,5,6,7,8}	8	f	\N	\N	2027-01-02 13:28:39.989331+00
public.accounts	approved		{n,tenant,customer_id,email,prefs}	7	t	public.accounts_governed	((SELECT weir.granted_values('public.accounts', 'tenant')) IS NULL OR tenant::text = ANY ((SELECT weir.granted_values('public.accounts', 'tenant'))::text[])) AND (CASE WHEN (SELECT weir.policy_applies('public.accounts', 'analyst')) THEN true ELSE false END OR CASE WHEN (SELECT weir.policy_applies('public.accounts', 'etl')) THEN true ELSE false END OR CASE WHEN (SELECT weir.policy_applies('public.accounts', 'partner')) THEN (n < 6) ELSE false END OR CASE WHEN (SELECT weir.policy_applies('public.accounts', 'support')) THEN true ELSE false END)	2027-01-02 13:28:40.020378+00
mart.latest	approved	6e1ee1f5-f1b4-4e1c-9903-72abc9ae3266	{1,2,3}	3	f	\N	\N	2027-01-02 13:28:42.215376+00
crm.profiles	approved	fd958cb2-c576-48be-a98c-71b9b1089033	{1,2,3}	8	f	\N	\N	2027-01-02 13:28:40.007143+00
mart.accounts	approved	4805dac3-af94-401e-9f76-2f56104f3e70	{1,2}	2	f	\N	\N	2027-01-02 13:28:42.226423+00
mart.twice	approved	2c6b80f1-8a4c-4678-81f3-ce00c9bb2c67	{1,2,3}	3	f	\N	\N	2027-01-02 13:28:42.236985+00
mart.on_draft	approved	d9ae3131-2ff8-47bd-8389-cbb709b53b0c	{1,2}	2	f	\N	\N	2027-01-02 13:28:42.24811+00
mart.visits	approved	d008e856-da48-4f53-b700-1727912839d7	{1,2}	2	f	\N	\N	2027-01-02 13:28:42.168293+00
mart.orders	approved	eb85aa9c-6f1c-49c2-bf0e-0f8ae180a81b	{1,2,3,4,5,6,7,8}	8	f	\N	\N	2027-01-02 13:28:42.185414+00
mart.spend	approved	628c723e-32c7-443e-9293-c84ea1a3b935	{1,2,3}	3	f	\N	\N	2027-01-02 13:28:42.203537+00
mart.sums	approved	ec40ad4d-a25c-4e2d-9b9e-c899e03fc0bd	{1,2}	2	f	\N	\N	2027-01-02 13:28:42.257692+00
mart.raw	approved	51bec9a3-c035-43c2-8b4f-e24139205064	{1,2}	2	f	\N	\N	2027-01-02 13:28:42.267109+00
mart.late	approved	16bd8eb9-b697-43fe-adb8-16a8c88431a2	{1,2}	2	f	\N	\N	2027-01-02 13:28:42.276848+00
mart.first_orders	approved	eb85aa9c-6f1c-49c2-bf0e-0f8ae180a81b	{1,2,3,4,5,6,7,8}	2	f	\N	\N	2027-01-02 13:28:42.297604+00
\.


--
-- Data for Name: classification; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.classification (relation, class, status, confidence, evidence, explicit, mask, scopes_rows, attname, path, remote_name, identity, remote_type, queued, scanned_at) FROM stdin;
public.accounts	user_id	approved	1	decided by postgres	t	hash	f	customer_id	{}	customer_id	customer_id		f	2027-01-02 13:28:40.041237+00
public.accounts	email	approved	1	decided by postgres	t	partial	f	email	{}	email	email		f	2027-01-02 13:28:40.041267+00
public.accounts	none	approved	1	decided by postgres	t	none	f	n	{}	n	n		f	2027-01-02 13:28:40.041278+00
public.accounts	none	approved	0.8	nothing personal was found	f	none	f	prefs	{theme}	\N	\N	\N	f	2027-01-02 13:28:40.019788+00
crm.orders	none	approved	1	decided by postgres	t	none	f	amount	{}	amount	8	decimal(9, 2)	f	2027-01-02 13:28:39.997006+00
crm.orders	user_id	approved	1	decided by postgres	t	hash	f	card	{}	card	5	decimal(12, 0)	f	2027-01-02 13:28:39.997034+00
crm.orders	user_id	approved	1	decided by postgres	t	hash	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:28:39.997046+00
crm.orders	user_id	approved	1	decided by postgres	t	hash	f	device	{}	device	3	uuid	f	2027-01-02 13:28:39.997056+00
crm.orders	email	approved	1	decided by postgres	t	partial	f	email	{}	email	7	string	f	2027-01-02 13:28:39.997067+00
crm.orders	user_id	approved	1	decided by postgres	t	hash	f	friends	{}	friends	6	list<9: element int>	f	2027-01-02 13:28:39.997076+00
crm.orders	handle	approved	1	decided by postgres	t	hash	f	login	{}	login	4	string	f	2027-01-02 13:28:39.997085+00
crm.orders	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:39.997094+00
public.accounts	tenant	approved	1	decided by postgres	t	none	t	tenant	{}	tenant	tenant		f	2027-01-02 13:28:40.041298+00
crm.customers	user_id	approved	1	decided by postgres	t	hash	f	customer_id	{}	customer_id	3	long	f	2027-01-02 13:28:39.981361+00
crm.customers	user_id	approved	1	decided by postgres	t	hash	f	device	{}	device	4	uuid	f	2027-01-02 13:28:39.98139+00
crm.customers	none	denied	1	decided by postgres	t	none	f	ssn	{}	ssn	7	string	f	2027-01-02 13:28:39.981431+00
crm.customers	email	approved	1	decided by postgres	t	partial	f	email	{}	email	6	string	f	2027-01-02 13:28:39.981403+00
crm.customers	handle	approved	1	decided by postgres	t	hash	f	login	{}	login	5	string	f	2027-01-02 13:28:39.981412+00
crm.customers	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:39.98142+00
crm.customers	tenant	approved	1	decided by postgres	t	none	t	tenant	{}	tenant	2	string	f	2027-01-02 13:28:39.981438+00
crm.profiles	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:40.013481+00
crm.profiles	free_text	approved	0.99	in field email, the name suggests email, and 4 of 4 distinct sampled values are email addresses, among other kinds of personal data	f	redact	f	owner	{}	owner	2	struct<4: customer_id long, 5: email string, 6: plan string>	f	2027-01-02 13:28:40.013509+00
crm.profiles	user_id	approved	1	decided by postgres	t	hash	f	owner	{customer_id}	\N	\N	\N	f	2027-01-02 13:28:40.006917+00
crm.profiles	email	approved	1	decided by postgres	t	partial	f	owner	{email}	\N	\N	\N	f	2027-01-02 13:28:40.006926+00
crm.profiles	none	approved	0.8	nothing personal was found	f	none	f	owner	{plan}	\N	\N	\N	f	2027-01-02 13:28:40.006809+00
crm.profiles	phone	approved	0.99	in field phone, the name suggests phone, and 4 of 4 distinct sampled values are international phone numbers	f	redact	f	tags	{}	tags	3	map<7: key string, 8: value string>	f	2027-01-02 13:28:40.01352+00
crm.profiles	none	approved	0.8	nothing personal was found	f	none	f	tags	{colour}	\N	\N	\N	f	2027-01-02 13:28:40.006848+00
crm.profiles	phone	approved	1	decided by postgres	t	redact	f	tags	{phone}	\N	\N	\N	f	2027-01-02 13:28:40.006889+00
mart.raw	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:28:42.270912+00
mart.visits	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:42.172392+00
public.accounts	email	approved	0.9	in field contact, 8 of 8 distinct sampled values are email addresses	f	partial	f	prefs	{}	prefs	prefs		f	2027-01-02 13:28:40.041289+00
public.accounts	email	approved	1	decided by postgres	t	partial	f	prefs	{contact}	\N	\N	\N	f	2027-01-02 13:28:40.019953+00
mart.visits	none	approved	1	decided by postgres	t	none	f	page	{}	page	2	string	f	2027-01-02 13:28:42.17242+00
mart.orders	none	approved	1	decided by postgres	t	none	f	amount	{}	amount	8	decimal(9, 2)	f	2027-01-02 13:28:42.196258+00
mart.orders	none	approved	1	decided by postgres	t	none	f	card	{}	card	5	decimal(12, 0)	f	2027-01-02 13:28:42.196286+00
mart.orders	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:28:42.196297+00
mart.orders	none	approved	1	decided by postgres	t	none	f	device	{}	device	3	uuid	f	2027-01-02 13:28:42.196308+00
mart.orders	none	approved	1	decided by postgres	t	none	f	email	{}	email	7	string	f	2027-01-02 13:28:42.196318+00
mart.orders	none	approved	1	decided by postgres	t	none	f	friends	{}	friends	6	list<9: element int>	f	2027-01-02 13:28:42.196328+00
mart.orders	none	approved	1	decided by postgres	t	none	f	login	{}	login	4	string	f	2027-01-02 13:28:42.196337+00
mart.orders	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:42.196345+00
mart.twice	user_id	approved	1	decided by postgres	t	hash	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:28:42.241904+00
mart.twice	none	approved	1	decided by postgres	t	none	f	device	{}	device	3	uuid	f	2027-01-02 13:28:42.241932+00
mart.twice	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:42.241942+00
mart.spend	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	1	long	f	2027-01-02 13:28:42.208478+00
mart.spend	none	approved	1	decided by postgres	t	none	f	device	{}	device	2	uuid	f	2027-01-02 13:28:42.208506+00
mart.spend	none	approved	1	decided by postgres	t	none	f	total	{}	total	3	decimal(38, 2)	f	2027-01-02 13:28:42.208518+00
mart.late	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:28:42.280738+00
mart.late	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:42.28077+00
mart.latest	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	1	long	f	2027-01-02 13:28:42.220356+00
mart.latest	none	approved	1	decided by postgres	t	none	f	device	{}	device	2	uuid	f	2027-01-02 13:28:42.220385+00
mart.latest	none	approved	1	decided by postgres	t	none	f	n	{}	n	3	int	f	2027-01-02 13:28:42.220396+00
mart.on_draft	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:28:42.251757+00
mart.on_draft	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:42.251784+00
mart.accounts	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	int	f	2027-01-02 13:28:42.230161+00
mart.accounts	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:42.230188+00
mart.first_orders	none	approved	1	decided by postgres	t	none	f	customer_id	{}	customer_id	2	long	f	2027-01-02 13:28:42.301461+00
mart.first_orders	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:42.301487+00
mart.sums	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:42.261338+00
mart.sums	none	approved	1	decided by postgres	t	none	f	next	{}	next	2	long	f	2027-01-02 13:28:42.261366+00
mart.raw	none	approved	1	decided by postgres	t	none	f	n	{}	n	1	int	f	2027-01-02 13:28:42.270939+00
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
crm.customers	device	1:NhyY5TcZ7AJFE5sgVb38uF65SjGUAaVet7qZve5+jzw
crm.customers	ssn	1:CzDnaB3iCWIvkSdzMQKRgWJ9mE5uXWuCsG4rkNBZiq4
crm.customers	login	1:DwygxBKdTddRKwfsa3qYnnYsVzqhJxFOqjrQQ/W3eYE
crm.customers	email	1:EITxvCBtgEtVCPCBa90Bk3FWweqc+h+U58ypG/w45dA
crm.orders	login	1:DwygxBKdTddRKwfsa3qYnnYsVzqhJxFOqjrQQ/W3eYE
crm.orders	device	1:NhyY5TcZ7AJFE5sgVb38uF65SjGUAaVet7qZve5+jzw
crm.orders	email	1:EITxvCBtgEtVCPCBa90Bk3FWweqc+h+U58ypG/w45dA
public.accounts	email	1:EITxvCBtgEtVCPCBa90Bk3FWweqc+h+U58ypG/w45dA
mart.orders	friends	1:AvqNVAvoJOIO6efVLZzat0M4l0d2szrYfTmZeKcHuV/F2gzq
mart.orders	device	1:FnyyxUGst+tDRiiZTAyd5ZC/yPXS7ueX5Fdwpuil58Q
mart.orders	customer_id	1:JTDzXi2c2rdjedZ1b9R3V3bu+Q+vh04r6Y7o0PzpUZk
mart.orders	login	1:JdrWxCjqhLAqXgCrLHy1ijJvvd5RNbG8ex2vw7UKwZo
mart.spend	device	1:FnyyxUGst+tDRiiZTAyd5ZC/yPXS7ueX5Fdwpuil58Q
mart.spend	customer_id	1:JTDzXi2c2rdjedZ1b9R3V3bu+Q+vh04r6Y7o0PzpUZk
mart.latest	device	1:FnyyxUGst+tDRiiZTAyd5ZC/yPXS7ueX5Fdwpuil58Q
mart.latest	customer_id	1:JTDzXi2c2rdjedZ1b9R3V3bu+Q+vh04r6Y7o0PzpUZk
mart.accounts	customer_id	1:JTDzXi2c2rdjedZ1b9R3V3bu+Q+vh04r6Y7o0PzpUZk
mart.twice	device	1:FnyyxUGst+tDRiiZTAyd5ZC/yPXS7ueX5Fdwpuil58Q
mart.twice	customer_id	1:JTDzXi2c2rdjedZ1b9R3V3bu+Q+vh04r6Y7o0PzpUZk
mart.on_draft	customer_id	1:JTDzXi2c2rdjedZ1b9R3V3bu+Q+vh04r6Y7o0PzpUZk
mart.sums	next	1:GhA7njxZXeJSXOzbaH4BIdfT60roUw0Z7atc/fLpnD4
mart.late	customer_id	1:JTDzXi2c2rdjedZ1b9R3V3bu+Q+vh04r6Y7o0PzpUZk
mart.first_orders	customer_id	1:JTDzXi2c2rdjedZ1b9R3V3bu+Q+vh04r6Y7o0PzpUZk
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
1	\\x7da6a2e5b5ca3969b5773737d3472d5702763b38a93d8d743b9ee75b7c99be4ae44ffc75de88474cdbe3b8736554fce9
\.


--
-- Data for Name: history; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.history (at, role, action, relation, column_name, detail) FROM stdin;
2027-01-02 13:28:39.208748+00	postgres	manage	crm.customers	\N	2fb5c270-510c-4755-87b6-7cde6f95973d
2027-01-02 13:28:39.219181+00	postgres	manage	crm.orders	\N	554c040b-77bd-45f3-82d5-1fa3aa3240f3
2027-01-02 13:28:39.22884+00	postgres	define class	\N	\N	email has mask partial
2027-01-02 13:28:39.230667+00	postgres	define class	\N	\N	handle has mask hash
2027-01-02 13:28:39.724337+00	postgres	scan	crm.customers	\N	new proposals: 7
2027-01-02 13:28:39.728372+00	postgres	review column	crm.customers	n	class none, pending (was none, pending)
2027-01-02 13:28:39.732002+00	postgres	review column	crm.customers	tenant	class tenant, pending (was none, pending)
2027-01-02 13:28:39.734721+00	postgres	review column	crm.customers	customer_id	class user_id, pending (was user_id, pending)
2027-01-02 13:28:39.736921+00	postgres	review column	crm.customers	device	class user_id, pending (was none, pending)
2027-01-02 13:28:39.739097+00	postgres	review column	crm.customers	login	class handle, pending (was user_id, pending)
2027-01-02 13:28:39.741206+00	postgres	review column	crm.customers	email	class email, pending (was email, pending)
2027-01-02 13:28:39.743183+00	postgres	review column	crm.customers	ssn	class none, pending (was national_id, pending)
2027-01-02 13:28:39.747854+00	postgres	review column	crm.customers	customer_id	class user_id, approved (was user_id, pending)
2027-01-02 13:28:39.74795+00	postgres	review column	crm.customers	device	class user_id, approved (was user_id, pending)
2027-01-02 13:28:39.748009+00	postgres	review column	crm.customers	email	class email, approved (was email, pending)
2027-01-02 13:28:39.748062+00	postgres	review column	crm.customers	login	class handle, approved (was handle, pending)
2027-01-02 13:28:39.748115+00	postgres	review column	crm.customers	n	class none, approved (was none, pending)
2027-01-02 13:28:39.748165+00	postgres	review column	crm.customers	ssn	class none, approved (was none, pending)
2027-01-02 13:28:39.748215+00	postgres	review column	crm.customers	tenant	class tenant, approved (was tenant, pending)
2027-01-02 13:28:39.749096+00	postgres	approved	crm.customers	\N	\N
2027-01-02 13:28:39.759687+00	postgres	scan	crm.orders	\N	new proposals: 8
2027-01-02 13:28:39.760957+00	postgres	review column	crm.orders	n	class none, pending (was none, pending)
2027-01-02 13:28:39.762189+00	postgres	review column	crm.orders	customer_id	class user_id, pending (was user_id, pending)
2027-01-02 13:28:39.763512+00	postgres	review column	crm.orders	device	class user_id, pending (was none, pending)
2027-01-02 13:28:39.764673+00	postgres	review column	crm.orders	login	class handle, pending (was user_id, pending)
2027-01-02 13:28:39.765816+00	postgres	review column	crm.orders	card	class user_id, pending (was none, pending)
2027-01-02 13:28:39.767002+00	postgres	review column	crm.orders	friends	class user_id, pending (was none, pending)
2027-01-02 13:28:39.768135+00	postgres	review column	crm.orders	email	class email, pending (was email, pending)
2027-01-02 13:28:39.769331+00	postgres	review column	crm.orders	amount	class none, pending (was none, pending)
2027-01-02 13:28:39.773787+00	postgres	review column	crm.orders	amount	class none, approved (was none, pending)
2027-01-02 13:28:39.773885+00	postgres	review column	crm.orders	card	class user_id, approved (was user_id, pending)
2027-01-02 13:28:39.773947+00	postgres	review column	crm.orders	customer_id	class user_id, approved (was user_id, pending)
2027-01-02 13:28:39.774+00	postgres	review column	crm.orders	device	class user_id, approved (was user_id, pending)
2027-01-02 13:28:39.77408+00	postgres	review column	crm.orders	email	class email, approved (was email, pending)
2027-01-02 13:28:39.774137+00	postgres	review column	crm.orders	friends	class user_id, approved (was user_id, pending)
2027-01-02 13:28:39.774187+00	postgres	review column	crm.orders	login	class handle, approved (was handle, pending)
2027-01-02 13:28:39.774244+00	postgres	review column	crm.orders	n	class none, approved (was none, pending)
2027-01-02 13:28:39.774742+00	postgres	approved	crm.orders	\N	\N
2027-01-02 13:28:39.776985+00	postgres	grant rows	\N	\N	tenant, all to postgres
2027-01-02 13:28:39.931909+00	postgres	scan	public.accounts	\N	new proposals: 7
2027-01-02 13:28:39.939129+00	postgres	govern	public.accounts	\N	view public.accounts_governed; raw readers postgres
2027-01-02 13:28:40.007195+00	postgres	scan	crm.profiles	\N	new proposals: 8
2027-01-02 13:28:40.00853+00	postgres	review column	crm.profiles	n	class none, pending (was user_id, pending)
2027-01-02 13:28:40.009678+00	postgres	review column	crm.profiles	owner.customer_id	class user_id, pending (was user_id, pending)
2027-01-02 13:28:40.010817+00	postgres	review column	crm.profiles	owner.email	class email, pending (was email, pending)
2027-01-02 13:28:40.011953+00	postgres	review column	crm.profiles	tags.phone	class phone, pending (was phone, pending)
2027-01-02 13:28:40.014542+00	postgres	review column	crm.profiles	n	class none, approved (was none, pending)
2027-01-02 13:28:40.014622+00	postgres	review column	crm.profiles	owner	class free_text, approved (was free_text, pending)
2027-01-02 13:28:40.014681+00	postgres	review column	crm.profiles	owner.customer_id	class user_id, approved (was user_id, pending)
2027-01-02 13:28:40.014735+00	postgres	review column	crm.profiles	owner.email	class email, approved (was email, pending)
2027-01-02 13:28:40.014788+00	postgres	review column	crm.profiles	owner.plan	class none, approved (was none, pending)
2027-01-02 13:28:40.01484+00	postgres	review column	crm.profiles	tags	class phone, approved (was phone, pending)
2027-01-02 13:28:40.014907+00	postgres	review column	crm.profiles	tags.colour	class none, approved (was none, pending)
2027-01-02 13:28:40.014961+00	postgres	review column	crm.profiles	tags.phone	class phone, approved (was phone, pending)
2027-01-02 13:28:40.015372+00	postgres	approved	crm.profiles	\N	\N
2027-01-02 13:28:40.021448+00	postgres	review column	public.accounts	n	class none, pending (was none, pending)
2027-01-02 13:28:40.025628+00	postgres	review column	public.accounts	tenant	class tenant, pending (was none, pending)
2027-01-02 13:28:40.031034+00	postgres	review column	public.accounts	customer_id	class user_id, pending (was user_id, pending)
2027-01-02 13:28:40.03429+00	postgres	review column	public.accounts	email	class email, pending (was email, pending)
2027-01-02 13:28:40.037438+00	postgres	review column	public.accounts	prefs.contact	class email, pending (was email, pending)
2027-01-02 13:28:40.042285+00	postgres	review column	public.accounts	customer_id	class user_id, approved (was user_id, pending)
2027-01-02 13:28:40.042366+00	postgres	review column	public.accounts	email	class email, approved (was email, pending)
2027-01-02 13:28:40.042425+00	postgres	review column	public.accounts	n	class none, approved (was none, pending)
2027-01-02 13:28:40.042479+00	postgres	review column	public.accounts	prefs	class email, approved (was email, pending)
2027-01-02 13:28:40.04253+00	postgres	review column	public.accounts	prefs.contact	class email, approved (was email, pending)
2027-01-02 13:28:40.042591+00	postgres	review column	public.accounts	prefs.theme	class none, approved (was none, pending)
2027-01-02 13:28:40.042645+00	postgres	review column	public.accounts	tenant	class tenant, approved (was tenant, pending)
2027-01-02 13:28:40.04304+00	postgres	approved	public.accounts	\N	\N
2027-01-02 13:28:42.168347+00	postgres	scan	mart.visits	\N	new proposals: 2
2027-01-02 13:28:40.065918+00	steward	review column	crm.customers	ssn	class none, denied (was none, approved)
2027-01-02 13:28:40.06985+00	steward	grant rows	\N	\N	tenant 'acme' to analyst
2027-01-02 13:28:40.070378+00	steward	grant rows	\N	\N	tenant 'bolt' to partner
2027-01-02 13:28:40.070833+00	steward	grant rows	\N	\N	tenant, all to support
2027-01-02 13:28:40.071292+00	steward	grant rows	\N	\N	tenant, all to etl
2027-01-02 13:28:40.073758+00	steward	create row policy	crm.customers	\N	analyst for analyst using true
2027-01-02 13:28:40.079259+00	steward	create row policy	crm.customers	\N	partner for partner using (n < 6)
2027-01-02 13:28:40.080659+00	steward	create row policy	crm.customers	\N	support for support using true
2027-01-02 13:28:40.082112+00	steward	create row policy	crm.customers	\N	etl for etl using true
2027-01-02 13:28:40.083246+00	steward	create row policy	public.accounts	\N	analyst for analyst using true
2027-01-02 13:28:40.096024+00	steward	create row policy	public.accounts	\N	partner for partner using (n < 6)
2027-01-02 13:28:40.100029+00	steward	create row policy	public.accounts	\N	support for support using true
2027-01-02 13:28:40.104064+00	steward	create row policy	public.accounts	\N	etl for etl using true
2027-01-02 13:28:40.108309+00	steward	grant pii	\N	\N	email to support, automatic: answers mail
2027-01-02 13:28:40.108637+00	steward	grant pii	\N	\N	user_id to support until 2077-01-02 13:28:40.108383+00: looks people up
2027-01-02 13:28:40.108897+00	steward	grant pii	\N	\N	user_id to billing, automatic: sends invoices
2027-01-02 13:28:40.109739+00	steward	create recogniser	\N	\N	logins proposes handle for columns '^login$' and values NULL
2027-01-02 13:28:40.110929+00	steward	define term	\N	\N	ARR
2027-01-02 13:28:40.113678+00	steward	annotate	crm.orders	\N	\N
2027-01-02 13:28:40.185052+00	etl	manage	mart.visits	\N	d008e856-da48-4f53-b700-1727912839d7
2027-01-02 13:28:40.192421+00	etl	define model	mart.visits	\N	\N
2027-01-02 13:28:40.266374+00	etl	manage	mart.orders	\N	eb85aa9c-6f1c-49c2-bf0e-0f8ae180a81b
2027-01-02 13:28:40.276105+00	etl	define model	mart.orders	\N	\N
2027-01-02 13:28:40.347496+00	etl	manage	mart.spend	\N	628c723e-32c7-443e-9293-c84ea1a3b935
2027-01-02 13:28:40.35525+00	etl	define model	mart.spend	\N	\N
2027-01-02 13:28:40.430868+00	etl	manage	mart.latest	\N	6e1ee1f5-f1b4-4e1c-9903-72abc9ae3266
2027-01-02 13:28:40.43826+00	etl	define model	mart.latest	\N	\N
2027-01-02 13:28:40.514671+00	etl	manage	mart.accounts	\N	4805dac3-af94-401e-9f76-2f56104f3e70
2027-01-02 13:28:40.522675+00	etl	define model	mart.accounts	\N	\N
2027-01-02 13:28:40.593939+00	etl	manage	mart.twice	\N	2c6b80f1-8a4c-4678-81f3-ce00c9bb2c67
2027-01-02 13:28:40.603772+00	etl	define model	mart.twice	\N	\N
2027-01-02 13:28:40.676331+00	etl	manage	mart.draft	\N	00d99be0-621e-450c-b5d0-83f0b98d868b
2027-01-02 13:28:40.683833+00	etl	define model	mart.draft	\N	\N
2027-01-02 13:28:40.755561+00	etl	manage	mart.on_draft	\N	d9ae3131-2ff8-47bd-8389-cbb709b53b0c
2027-01-02 13:28:40.763006+00	etl	define model	mart.on_draft	\N	\N
2027-01-02 13:28:40.835047+00	etl	manage	mart.sums	\N	ec40ad4d-a25c-4e2d-9b9e-c899e03fc0bd
2027-01-02 13:28:40.842433+00	etl	define model	mart.sums	\N	\N
2027-01-02 13:28:40.919145+00	billing	manage	mart.raw	\N	51bec9a3-c035-43c2-8b4f-e24139205064
2027-01-02 13:28:40.929997+00	billing	inherit class	mart.raw	customer_id	class user_id, inherited from crm.orders.customer_id
2027-01-02 13:28:40.93034+00	billing	define model	mart.raw	\N	\N
2027-01-02 13:28:41.007477+00	late	manage	mart.late	\N	16bd8eb9-b697-43fe-adb8-16a8c88431a2
2027-01-02 13:28:41.01918+00	late	define model	mart.late	\N	\N
2027-01-02 13:28:42.169507+00	postgres	review column	mart.visits	n	class none, pending (was none, pending)
2027-01-02 13:28:42.170781+00	postgres	review column	mart.visits	page	class none, pending (was none, pending)
2027-01-02 13:28:42.173197+00	postgres	review column	mart.visits	n	class none, approved (was none, pending)
2027-01-02 13:28:42.173274+00	postgres	review column	mart.visits	page	class none, approved (was none, pending)
2027-01-02 13:28:42.173605+00	postgres	approved	mart.visits	\N	\N
2027-01-02 13:28:42.185443+00	postgres	scan	mart.orders	\N	new proposals: 8
2027-01-02 13:28:42.186541+00	postgres	review column	mart.orders	n	class none, pending (was none, pending)
2027-01-02 13:28:42.187778+00	postgres	review column	mart.orders	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:28:42.188901+00	postgres	review column	mart.orders	device	class none, pending (was none, pending)
2027-01-02 13:28:42.190012+00	postgres	review column	mart.orders	login	class none, pending (was handle, pending)
2027-01-02 13:28:42.191159+00	postgres	review column	mart.orders	card	class none, pending (was none, pending)
2027-01-02 13:28:42.192356+00	postgres	review column	mart.orders	friends	class none, pending (was none, pending)
2027-01-02 13:28:42.193463+00	postgres	review column	mart.orders	email	class none, pending (was email, pending)
2027-01-02 13:28:42.194584+00	postgres	review column	mart.orders	amount	class none, pending (was none, pending)
2027-01-02 13:28:42.197397+00	postgres	review column	mart.orders	amount	class none, approved (was none, pending)
2027-01-02 13:28:42.197474+00	postgres	review column	mart.orders	card	class none, approved (was none, pending)
2027-01-02 13:28:42.197531+00	postgres	review column	mart.orders	customer_id	class none, approved (was none, pending)
2027-01-02 13:28:42.197583+00	postgres	review column	mart.orders	device	class none, approved (was none, pending)
2027-01-02 13:28:42.197634+00	postgres	review column	mart.orders	email	class none, approved (was none, pending)
2027-01-02 13:28:42.197684+00	postgres	review column	mart.orders	friends	class none, approved (was none, pending)
2027-01-02 13:28:42.197734+00	postgres	review column	mart.orders	login	class none, approved (was none, pending)
2027-01-02 13:28:42.197784+00	postgres	review column	mart.orders	n	class none, approved (was none, pending)
2027-01-02 13:28:42.198123+00	postgres	approved	mart.orders	\N	\N
2027-01-02 13:28:42.203565+00	postgres	scan	mart.spend	\N	new proposals: 3
2027-01-02 13:28:42.20456+00	postgres	review column	mart.spend	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:28:42.205743+00	postgres	review column	mart.spend	device	class none, pending (was none, pending)
2027-01-02 13:28:42.206927+00	postgres	review column	mart.spend	total	class none, pending (was none, pending)
2027-01-02 13:28:42.209304+00	postgres	review column	mart.spend	customer_id	class none, approved (was none, pending)
2027-01-02 13:28:42.209382+00	postgres	review column	mart.spend	device	class none, approved (was none, pending)
2027-01-02 13:28:42.20944+00	postgres	review column	mart.spend	total	class none, approved (was none, pending)
2027-01-02 13:28:42.209731+00	postgres	approved	mart.spend	\N	\N
2027-01-02 13:28:42.215404+00	postgres	scan	mart.latest	\N	new proposals: 3
2027-01-02 13:28:42.216467+00	postgres	review column	mart.latest	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:28:42.217715+00	postgres	review column	mart.latest	device	class none, pending (was none, pending)
2027-01-02 13:28:42.218837+00	postgres	review column	mart.latest	n	class none, pending (was none, pending)
2027-01-02 13:28:42.221182+00	postgres	review column	mart.latest	customer_id	class none, approved (was none, pending)
2027-01-02 13:28:42.221259+00	postgres	review column	mart.latest	device	class none, approved (was none, pending)
2027-01-02 13:28:42.221327+00	postgres	review column	mart.latest	n	class none, approved (was none, pending)
2027-01-02 13:28:42.221616+00	postgres	approved	mart.latest	\N	\N
2027-01-02 13:28:42.226451+00	postgres	scan	mart.accounts	\N	new proposals: 2
2027-01-02 13:28:42.227499+00	postgres	review column	mart.accounts	n	class none, pending (was none, pending)
2027-01-02 13:28:42.228705+00	postgres	review column	mart.accounts	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:28:42.230956+00	postgres	review column	mart.accounts	customer_id	class none, approved (was none, pending)
2027-01-02 13:28:42.231037+00	postgres	review column	mart.accounts	n	class none, approved (was none, pending)
2027-01-02 13:28:42.231331+00	postgres	approved	mart.accounts	\N	\N
2027-01-02 13:28:42.237014+00	postgres	scan	mart.twice	\N	new proposals: 3
2027-01-02 13:28:42.238188+00	postgres	review column	mart.twice	n	class none, pending (was none, pending)
2027-01-02 13:28:42.239311+00	postgres	review column	mart.twice	customer_id	class user_id, pending (was user_id, pending)
2027-01-02 13:28:42.240416+00	postgres	review column	mart.twice	device	class none, pending (was none, pending)
2027-01-02 13:28:42.242751+00	postgres	review column	mart.twice	customer_id	class user_id, approved (was user_id, pending)
2027-01-02 13:28:42.242832+00	postgres	review column	mart.twice	device	class none, approved (was none, pending)
2027-01-02 13:28:42.242909+00	postgres	review column	mart.twice	n	class none, approved (was none, pending)
2027-01-02 13:28:42.2432+00	postgres	approved	mart.twice	\N	\N
2027-01-02 13:28:42.248137+00	postgres	scan	mart.on_draft	\N	new proposals: 2
2027-01-02 13:28:42.249121+00	postgres	review column	mart.on_draft	n	class none, pending (was none, pending)
2027-01-02 13:28:42.250266+00	postgres	review column	mart.on_draft	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:28:42.252588+00	postgres	review column	mart.on_draft	customer_id	class none, approved (was none, pending)
2027-01-02 13:28:42.252666+00	postgres	review column	mart.on_draft	n	class none, approved (was none, pending)
2027-01-02 13:28:42.252972+00	postgres	approved	mart.on_draft	\N	\N
2027-01-02 13:28:42.257719+00	postgres	scan	mart.sums	\N	new proposals: 2
2027-01-02 13:28:42.258803+00	postgres	review column	mart.sums	n	class none, pending (was none, pending)
2027-01-02 13:28:42.259933+00	postgres	review column	mart.sums	next	class none, pending (was none, pending)
2027-01-02 13:28:42.262192+00	postgres	review column	mart.sums	n	class none, approved (was none, pending)
2027-01-02 13:28:42.262272+00	postgres	review column	mart.sums	next	class none, approved (was none, pending)
2027-01-02 13:28:42.262561+00	postgres	approved	mart.sums	\N	\N
2027-01-02 13:28:42.267136+00	postgres	scan	mart.raw	\N	new proposals: 1
2027-01-02 13:28:42.268214+00	postgres	review column	mart.raw	n	class none, pending (was none, pending)
2027-01-02 13:28:42.269398+00	postgres	review column	mart.raw	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:28:42.27169+00	postgres	review column	mart.raw	customer_id	class none, approved (was none, pending)
2027-01-02 13:28:42.27177+00	postgres	review column	mart.raw	n	class none, approved (was none, pending)
2027-01-02 13:28:42.272122+00	postgres	approved	mart.raw	\N	\N
2027-01-02 13:28:42.27689+00	postgres	scan	mart.late	\N	new proposals: 2
2027-01-02 13:28:42.277923+00	postgres	review column	mart.late	n	class none, pending (was none, pending)
2027-01-02 13:28:42.279228+00	postgres	review column	mart.late	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:28:42.281583+00	postgres	review column	mart.late	customer_id	class none, approved (was none, pending)
2027-01-02 13:28:42.28166+00	postgres	review column	mart.late	n	class none, approved (was none, pending)
2027-01-02 13:28:42.281972+00	postgres	approved	mart.late	\N	\N
2027-01-02 13:28:42.297636+00	postgres	scan	mart.first_orders	\N	new proposals: 2
2027-01-02 13:28:42.298846+00	postgres	review column	mart.first_orders	n	class none, pending (was none, pending)
2027-01-02 13:28:42.300014+00	postgres	review column	mart.first_orders	customer_id	class none, pending (was user_id, pending)
2027-01-02 13:28:42.302323+00	postgres	review column	mart.first_orders	customer_id	class none, approved (was none, pending)
2027-01-02 13:28:42.302405+00	postgres	review column	mart.first_orders	n	class none, approved (was none, pending)
2027-01-02 13:28:42.302699+00	postgres	approved	mart.first_orders	\N	\N
2027-01-02 13:28:43.491534+00	postgres	revoke pii	\N	\N	user_id from billing
2027-01-02 13:28:43.492433+00	postgres	grant pii	\N	\N	user_id to late, automatic: came later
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
lake	crm	profiles	file:///proc/self/cwd/warehouse/crm/profiles/metadata/00001-8fbb04d2-e2d6-4398-9134-e8128ce78c63.metadata.json	file:///proc/self/cwd/warehouse/crm/profiles/metadata/00000-dc479d3f-d5cd-48ea-b832-574a2c7a9703.metadata.json	TABLE
lake	crm	customers	file:///proc/self/cwd/warehouse/crm/customers-2fb5c270-510c-4755-87b6-7cde6f95973d/metadata/00001-4e91d09b-1ab9-4b43-b044-e6da05a6250a.metadata.json	file:///proc/self/cwd/warehouse/crm/customers-2fb5c270-510c-4755-87b6-7cde6f95973d/metadata/00000-a48c358a-0e21-4f19-a06a-70edd517023e.metadata.json	TABLE
lake	mart	accounts	file:///proc/self/cwd/warehouse/mart/accounts-4805dac3-af94-401e-9f76-2f56104f3e70/metadata/00002-0a68c5c1-6700-49b6-b6b2-2d7a1b1d94c0.metadata.json	file:///proc/self/cwd/warehouse/mart/accounts-4805dac3-af94-401e-9f76-2f56104f3e70/metadata/00001-c3a129cc-321c-4f51-bfbd-8c88a934399c.metadata.json	TABLE
lake	crm	orders	file:///proc/self/cwd/warehouse/crm/orders-554c040b-77bd-45f3-82d5-1fa3aa3240f3/metadata/00002-35d1460a-3a47-4b9b-9ece-3a1c9edd7c88.metadata.json	file:///proc/self/cwd/warehouse/crm/orders-554c040b-77bd-45f3-82d5-1fa3aa3240f3/metadata/00001-111c731b-0bc0-4c19-b2bd-bffcdb55dc6f.metadata.json	TABLE
lake	mart	visits	file:///proc/self/cwd/warehouse/mart/visits-d008e856-da48-4f53-b700-1727912839d7/metadata/00002-04cc92a2-db8d-48be-982e-d9373511aba1.metadata.json	file:///proc/self/cwd/warehouse/mart/visits-d008e856-da48-4f53-b700-1727912839d7/metadata/00001-0c4d4f44-59a4-4405-a544-72adc82e9dd6.metadata.json	TABLE
lake	mart	orders	file:///proc/self/cwd/warehouse/mart/orders-eb85aa9c-6f1c-49c2-bf0e-0f8ae180a81b/metadata/00002-dfea42f3-3629-4141-8446-4d21dad313cd.metadata.json	file:///proc/self/cwd/warehouse/mart/orders-eb85aa9c-6f1c-49c2-bf0e-0f8ae180a81b/metadata/00001-438479b1-0409-4aa5-803c-7106ce30ef2a.metadata.json	TABLE
lake	mart	spend	file:///proc/self/cwd/warehouse/mart/spend-628c723e-32c7-443e-9293-c84ea1a3b935/metadata/00002-09646023-9ae1-4dab-9fa5-c8f5e22e1cce.metadata.json	file:///proc/self/cwd/warehouse/mart/spend-628c723e-32c7-443e-9293-c84ea1a3b935/metadata/00001-bae20cf2-8ea1-4d25-8288-65e1e72e7edd.metadata.json	TABLE
lake	mart	latest	file:///proc/self/cwd/warehouse/mart/latest-6e1ee1f5-f1b4-4e1c-9903-72abc9ae3266/metadata/00002-9e34507e-f7ca-4b81-b0aa-b1ce0dd19a7a.metadata.json	file:///proc/self/cwd/warehouse/mart/latest-6e1ee1f5-f1b4-4e1c-9903-72abc9ae3266/metadata/00001-57a90453-6732-4c59-b6b0-1229307e7387.metadata.json	TABLE
lake	mart	twice	file:///proc/self/cwd/warehouse/mart/twice-2c6b80f1-8a4c-4678-81f3-ce00c9bb2c67/metadata/00002-16374925-4dcc-4638-a0bc-1621ee276c7a.metadata.json	file:///proc/self/cwd/warehouse/mart/twice-2c6b80f1-8a4c-4678-81f3-ce00c9bb2c67/metadata/00001-91bc2c97-5e1a-4552-9f25-e03485d0d384.metadata.json	TABLE
lake	mart	draft	file:///proc/self/cwd/warehouse/mart/draft-00d99be0-621e-450c-b5d0-83f0b98d868b/metadata/00002-e6729d4a-f0c2-411b-9ae4-91bb88c3021d.metadata.json	file:///proc/self/cwd/warehouse/mart/draft-00d99be0-621e-450c-b5d0-83f0b98d868b/metadata/00001-dd661d11-f8fc-43f8-808c-cd874fed69f4.metadata.json	TABLE
lake	mart	on_draft	file:///proc/self/cwd/warehouse/mart/on_draft-d9ae3131-2ff8-47bd-8389-cbb709b53b0c/metadata/00002-39343164-fa79-4c7e-b334-3c2e49f080f6.metadata.json	file:///proc/self/cwd/warehouse/mart/on_draft-d9ae3131-2ff8-47bd-8389-cbb709b53b0c/metadata/00001-d7115ac4-68d0-4740-94e5-fbe0a8b7b521.metadata.json	TABLE
lake	mart	sums	file:///proc/self/cwd/warehouse/mart/sums-ec40ad4d-a25c-4e2d-9b9e-c899e03fc0bd/metadata/00002-96148b8a-847a-42d4-8fa2-c66085bb7164.metadata.json	file:///proc/self/cwd/warehouse/mart/sums-ec40ad4d-a25c-4e2d-9b9e-c899e03fc0bd/metadata/00001-1df07bd0-d50c-4636-90de-763f1219298a.metadata.json	TABLE
lake	mart	raw	file:///proc/self/cwd/warehouse/mart/raw-51bec9a3-c035-43c2-8b4f-e24139205064/metadata/00002-580a6b98-33f8-4a03-b4bc-f226b771b50b.metadata.json	file:///proc/self/cwd/warehouse/mart/raw-51bec9a3-c035-43c2-8b4f-e24139205064/metadata/00001-a65d4205-c8ff-4488-9f3f-9bc088fb522a.metadata.json	TABLE
lake	mart	late	file:///proc/self/cwd/warehouse/mart/late-16bd8eb9-b697-43fe-adb8-16a8c88431a2/metadata/00002-9ab92f36-f98d-41d6-b2ca-4c09b350b3e7.metadata.json	file:///proc/self/cwd/warehouse/mart/late-16bd8eb9-b697-43fe-adb8-16a8c88431a2/metadata/00001-d1f47955-58e4-4816-a5a3-fb8f881d8672.metadata.json	TABLE
\.


--
-- Data for Name: jobs; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.jobs (name, owner, cron, time_zone, command, paused, home, next_run_at) FROM stdin;
leap day	steward	0 0 29 2 *	UTC	SELECT 1	f	1:f88db826c894c425:00000001:16394:16799	2028-02-29 00:00:00+00
model mart.spend	etl	0 0 29 2 *	UTC	CALL weir.run('mart.spend')	f	1:f88db826c894c425:00000001:16394:16799	2028-02-29 00:00:00+00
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
crm.customers	2fb5c270-510c-4755-87b6-7cde6f95973d
crm.orders	554c040b-77bd-45f3-82d5-1fa3aa3240f3
mart.visits	d008e856-da48-4f53-b700-1727912839d7
mart.orders	eb85aa9c-6f1c-49c2-bf0e-0f8ae180a81b
mart.spend	628c723e-32c7-443e-9293-c84ea1a3b935
mart.latest	6e1ee1f5-f1b4-4e1c-9903-72abc9ae3266
mart.accounts	4805dac3-af94-401e-9f76-2f56104f3e70
mart.twice	2c6b80f1-8a4c-4678-81f3-ce00c9bb2c67
mart.draft	00d99be0-621e-450c-b5d0-83f0b98d868b
mart.on_draft	d9ae3131-2ff8-47bd-8389-cbb709b53b0c
mart.sums	ec40ad4d-a25c-4e2d-9b9e-c899e03fc0bd
mart.raw	51bec9a3-c035-43c2-8b4f-e24139205064
mart.late	16bd8eb9-b697-43fe-adb8-16a8c88431a2
\.


--
-- Data for Name: model_definitions; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.model_definitions (target, name, version, definition, search_path, time_zone, deparsed, views, identity, filled_by, needs_scan, checked, succeeded_at, changed_at, failing) FROM stdin;
mart.latest	mart.latest	1	{"mode": "merge", "name": "mart.latest", "query": "SELECT customer_id, device, n FROM mart.orders", "server": "lake", "retries": 2, "unique_key": ["customer_id", "device"], "allow_masked": false, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT customer_id,\n    device,\n    n\n   FROM mart.orders	1899914b932bd37a50b983c5e7c90ae93b	6e1ee1f5-f1b4-4e1c-9903-72abc9ae3266	etl	f	{"run": "b729a6ff-2d0a-49a8-aa15-971c7bb86c6c", "held": "8", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "etl", "cursor": ["n", "integer", "merge"], "inputs": "f28aa80d043fd101e8957fff8167bd7a", "doubted": 0, "earlier": "12", "formula": "de8ad89a750df3902a9c3a4a4a8d6afd", "version": 1, "checksum": "22722060893253542", "comparable": null}	2027-01-02 13:28:42.778071+00	2027-01-02 13:28:42.778071+00	f
mart.accounts	mart.accounts	1	{"mode": "replace", "name": "mart.accounts", "query": "SELECT n, customer_id FROM public.accounts_governed", "server": "lake", "retries": 2, "allow_masked": true, "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id\n   FROM public.accounts_governed	1899914b932bd37a50b983c5e7c90ae93b	4805dac3-af94-401e-9f76-2f56104f3e70	etl	f	{"run": "55ef2f90-6324-482e-b6be-3392be6a795d", "held": "8", "clock": [null, "UTC"], "owner": "etl", "cursor": [null, null, "replace"], "inputs": null, "formula": "ce1cd07d659de7e224ce8a70f4a0283b", "version": 1, "comparable": null}	2027-01-02 13:28:42.883385+00	2027-01-02 13:28:42.883385+00	f
mart.twice	mart.twice	1	{"mode": "replace", "name": "mart.twice", "query": "SELECT n, customer_id, device FROM crm.customers", "server": "lake", "retries": 2, "allow_masked": true, "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id,\n    device\n   FROM crm.customers	1899914b932bd37a50b983c5e7c90ae93b	2c6b80f1-8a4c-4678-81f3-ce00c9bb2c67	etl	f	{"run": "c8978636-2d2e-42cb-80de-89badfb3d357", "held": "8", "clock": [null, "UTC"], "owner": "etl", "cursor": [null, null, "replace"], "inputs": null, "formula": "0dc1302c9437c267b2abc5e903f7cb61", "version": 1, "comparable": null}	2027-01-02 13:28:42.966141+00	2027-01-02 13:28:42.966141+00	f
mart.draft	mart.draft	1	{"mode": "append", "name": "mart.draft", "query": "SELECT n, customer_id FROM crm.orders", "server": "lake", "retries": 2, "allow_masked": true, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id\n   FROM crm.orders	1899914b932bd37a50b983c5e7c90ae93b	00d99be0-621e-450c-b5d0-83f0b98d868b	etl	f	{"run": "7020cfd8-1ddf-43d1-82b4-34e915b5e788", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": "12", "formula": "8eaa2456d8ae42707af63f9f69ea492a", "version": 1, "checksum": "1663017716500", "comparable": ["n", "customer_id"]}	2027-01-02 13:28:43.157788+00	2027-01-02 13:28:43.076892+00	f
mart.on_draft	mart.on_draft	1	{"mode": "append", "name": "mart.on_draft", "query": "TABLE mart.draft", "server": "lake", "retries": 2, "allow_masked": false, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id\n   FROM mart.draft	1899914b932bd37a50b983c5e7c90ae93b	d9ae3131-2ff8-47bd-8389-cbb709b53b0c	etl	f	{"run": "39577d38-9c65-4f76-8771-f53c254eb0f1", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": "08942bc8b503c3a0a89825ef6de7e5a7", "doubted": 0, "earlier": "12", "formula": "c0b732fae0e0e09060dcf6e5021c0908", "version": 1, "checksum": "1663017716500", "comparable": ["n", "customer_id"]}	2027-01-02 13:28:43.198771+00	2027-01-02 13:28:43.198771+00	f
mart.visits	mart.visits	1	{"mode": "append", "name": "mart.visits", "query": "TABLE public.visits", "server": "lake", "retries": 2, "allow_masked": false, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    page\n   FROM public.visits	1899914b932bd37a50b983c5e7c90ae93b	d008e856-da48-4f53-b700-1727912839d7	etl	f	{"run": "9fbdd90f-aa69-4638-9fdd-da65a9a7bcf2", "held": "4", "mark": "3", "clock": [null, "UTC"], "count": 4, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": "c300be076b38492300f90b2b06a094bd", "doubted": 0, "earlier": "2", "formula": "10362351ddc92025bfeba76a03e6a3df", "version": 1, "checksum": "63352332598", "comparable": ["n", "page"]}	2027-01-02 13:28:42.380462+00	2027-01-02 13:28:42.380462+00	f
mart.orders	mart.orders	1	{"mode": "append", "name": "mart.orders", "query": "TABLE crm.orders", "server": "lake", "retries": 2, "allow_masked": true, "partition_by": "truncate(1000, customer_id)", "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id,\n    device,\n    login,\n    card,\n    friends,\n    email,\n    amount\n   FROM crm.orders	1899914b932bd37a50b983c5e7c90ae93b	eb85aa9c-6f1c-49c2-bf0e-0f8ae180a81b	etl	f	{"run": "ba84b7a8-896e-49fa-b5ee-3789b6b3c11e", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": "12", "formula": "75fd308ca1bef5c73af8f85dd94cef0b", "version": 1, "checksum": "1663017716500", "comparable": ["n", "customer_id", "device", "login", "card", "friends", "email", "amount"]}	2027-01-02 13:28:42.70171+00	2027-01-02 13:28:42.486441+00	f
mart.spend	mart.spend	1	{"mode": "replace", "name": "mart.spend", "query": "SELECT customer_id, device, sum(amount) AS total FROM mart.orders GROUP BY 1, 2", "server": "lake", "retries": 2, "schedule": "0 0 29 2 *", "allow_masked": false, "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT customer_id,\n    device,\n    sum(amount) AS total\n   FROM mart.orders\n  GROUP BY customer_id, device	1899914b932bd37a50b983c5e7c90ae93b	628c723e-32c7-443e-9293-c84ea1a3b935	etl	f	{"run": "58df4905-8fa0-435f-9692-37a2337dfafd", "held": "8", "clock": [null, "UTC"], "owner": "etl", "cursor": [null, null, "replace"], "inputs": "cb49c2aa5a61311477f0e35f0c346be0", "formula": "33907df3ab8b4dfcd96dd660cae68cd2", "version": 1, "comparable": null}	2027-01-02 13:28:42.617462+00	2027-01-02 13:28:42.617462+00	f
mart.sums	mart.sums	1	{"mode": "append", "name": "mart.sums", "query": "SELECT n, customer_id + 1 AS next FROM crm.orders", "server": "lake", "retries": 2, "allow_masked": true, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    (customer_id + 1) AS next\n   FROM crm.orders	1899914b932bd37a50b983c5e7c90ae93b	ec40ad4d-a25c-4e2d-9b9e-c899e03fc0bd	etl	f	{"run": "9b1abe2f-bbf2-46b7-b327-2be7ec3b0304", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "etl", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": "12", "formula": "f39f6aad599cc83ed8dc86eaa7d52098", "version": 1, "checksum": "1663017716500", "comparable": ["n", "next"]}	2027-01-02 13:28:43.294686+00	2027-01-02 13:28:43.294686+00	f
mart.raw	mart.raw	1	{"mode": "append", "name": "mart.raw", "query": "SELECT n, customer_id FROM crm.orders", "server": "lake", "retries": 2, "allow_masked": true, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id\n   FROM crm.orders	1899914b932bd37a50b983c5e7c90ae93b	51bec9a3-c035-43c2-8b4f-e24139205064	billing	f	{"run": "4dd33c40-78b0-4428-b514-dcaadbcebdbb", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "billing", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": "12", "formula": "8eaa2456d8ae42707af63f9f69ea492a", "version": 1, "checksum": "1663017716500", "comparable": ["n", "customer_id"]}	2027-01-02 13:28:43.385989+00	2027-01-02 13:28:43.385989+00	f
mart.late	mart.late	1	{"mode": "append", "name": "mart.late", "query": "SELECT n, customer_id FROM crm.orders", "server": "lake", "retries": 2, "allow_masked": true, "cursor_column": "n", "allow_filtered": false}	pg_catalog, public, pg_temp	UTC	 SELECT n,\n    customer_id\n   FROM crm.orders	1899914b932bd37a50b983c5e7c90ae93b	16bd8eb9-b697-43fe-adb8-16a8c88431a2	late	f	{"run": "88e053f6-850e-4ad6-9840-8a8fd7c4f3f3", "held": "20", "mark": "20", "clock": [null, "UTC"], "count": 20, "owner": "late", "cursor": ["n", "integer", "append"], "inputs": null, "doubted": 0, "earlier": "12", "formula": "8eaa2456d8ae42707af63f9f69ea492a", "version": 1, "checksum": "1663017716500", "comparable": ["n", "customer_id"]}	2027-01-02 13:28:43.484181+00	2027-01-02 13:28:43.484181+00	f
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
mart.raw	n	crm.orders	n	copied
mart.raw	customer_id	crm.orders	customer_id	copied
mart.raw	\N	crm.orders	\N	reads
mart.late	\N	crm.orders	\N	reads
mart.late	n	crm.orders	n	copied
mart.late	customer_id	crm.orders	customer_id	copied
\.


--
-- Data for Name: pii_grants; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.pii_grants (role, class, automatic, expires_at, reason) FROM stdin;
support	email	t	\N	answers mail
support	user_id	f	2077-01-02 13:28:40.108383+00	looks people up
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
weir-secret:1:db2dcad7-68b1-4e8a-80b4-0ad1e37fb262	events	-	password	reader-secret	{url=@CLICKHOUSE@}
\.


--
-- Data for Name: table_homes; Type: TABLE DATA; Schema: weir; Owner: postgres
--

COPY weir.table_homes (identity, home) FROM stdin;
2fb5c270-510c-4755-87b6-7cde6f95973d	1:f88db826c894c425:00000001:16394:16799
554c040b-77bd-45f3-82d5-1fa3aa3240f3	1:f88db826c894c425:00000001:16394:16799
d008e856-da48-4f53-b700-1727912839d7	1:f88db826c894c425:00000001:16394:16799
eb85aa9c-6f1c-49c2-bf0e-0f8ae180a81b	1:f88db826c894c425:00000001:16394:16799
628c723e-32c7-443e-9293-c84ea1a3b935	1:f88db826c894c425:00000001:16394:16799
6e1ee1f5-f1b4-4e1c-9903-72abc9ae3266	1:f88db826c894c425:00000001:16394:16799
4805dac3-af94-401e-9f76-2f56104f3e70	1:f88db826c894c425:00000001:16394:16799
2c6b80f1-8a4c-4678-81f3-ce00c9bb2c67	1:f88db826c894c425:00000001:16394:16799
00d99be0-621e-450c-b5d0-83f0b98d868b	1:f88db826c894c425:00000001:16394:16799
d9ae3131-2ff8-47bd-8389-cbb709b53b0c	1:f88db826c894c425:00000001:16394:16799
ec40ad4d-a25c-4e2d-9b9e-c899e03fc0bd	1:f88db826c894c425:00000001:16394:16799
51bec9a3-c035-43c2-8b4f-e24139205064	1:f88db826c894c425:00000001:16394:16799
16bd8eb9-b697-43fe-adb8-16a8c88431a2	1:f88db826c894c425:00000001:16394:16799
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


