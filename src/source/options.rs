//! Every option that Weir's wrappers take. This one table drives validation, hints, the handling
//! of secrets and the reference in the docs.

use Format::{Boolean, Choice, Integer, Location, Secret, Text, Url};
use Object::{Column, Mapping, Server, Table};

use super::Kind;

/// What an option is set on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Object {
    Wrapper,
    Server,
    Mapping,
    Table,
    Column,
    Import,
}

impl Object {
    pub fn name(self) -> &'static str {
        match self {
            Self::Wrapper => "foreign-data wrapper",
            Server => "server",
            Mapping => "user mapping",
            Table => "foreign table",
            Column => "column",
            Self::Import => "schema import",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Secret,
    Boolean,
    Integer,
    Choice(&'static [&'static str]),
    /// An HTTP or HTTPS address.
    Url,
    /// A name, a path, or a URL of any scheme.
    Location,
}

#[derive(Debug)]
pub struct Known {
    pub object: Object,
    /// A final `*` stands for any text.
    pub name: &'static str,
    pub format: Format,
    pub description: &'static str,
}

impl Known {
    pub fn matches(&self, name: &str) -> bool {
        match self.name.strip_suffix('*') {
            Some(prefix) => name.len() > prefix.len() && name.starts_with(prefix),
            None => name == self.name,
        }
    }
}

pub fn known(kind: Kind) -> impl Iterator<Item = &'static Known> + Clone {
    let own = match kind {
        Kind::Iceberg => ICEBERG,
        Kind::ClickHouse => CLICKHOUSE,
    };
    own.iter().chain(COMMON)
}

const fn option(object: Object, name: &'static str, format: Format, description: &'static str) -> Known {
    Known { object, name, format, description }
}

#[rustfmt::skip]
const ICEBERG: &[Known] = &[
    option(Server, "type", Choice(&["rest", "postgres"]), "`rest` (the default), or `postgres` for the embedded catalog"),
    option(Server, "uri", Url, "The REST catalog's address. Required for `rest`"),
    option(Server, "warehouse", Location, "The warehouse's name or location. Only a superuser may give a local path"),
    option(Server, "location", Location, "Where new tables go, for a REST catalog that does not choose, such as Glue"),
    option(Server, "prefix", Text, "The prefix of the catalog's paths, if the catalog does not send one"),
    option(Server, "oauth2-server-uri", Url, "Where `credential` is exchanged for a token. The default is the catalog"),
    option(Server, "scope", Text, "The OAuth2 scope"),
    option(Server, "audience", Text, "The OAuth2 audience"),
    option(Server, "resource", Text, "The OAuth2 resource"),
    option(Server, "rest.sigv4-enabled", Boolean, "Sign catalog requests with AWS Signature Version 4"),
    option(Server, "rest.signing-name", Text, "The service to sign for, such as `s3tables` or `glue`"),
    option(Server, "rest.signing-region", Text, "The region to sign for"),
    option(Server, "header.X-Iceberg-Access-Delegation", Text, "The default, `vended-credentials`, asks the catalog for storage keys. Empty asks for none"),
    option(Server, "client.region", Text, "The AWS region, where no other option gives one"),
    option(Server, "s3.endpoint", Url, "The address of an S3-compatible store"),
    option(Server, "s3.region", Text, "The bucket's region"),
    option(Server, "s3.force-virtual-addressing", Boolean, "Put the bucket in the host name, not the path"),
    option(Server, "s3.anonymous", Boolean, "Read a public bucket without keys"),
    option(Server, "gcs.service.host", Url, "Another address for Google Cloud Storage"),
    option(Server, "adls.account-name", Text, "The Azure storage account"),
    option(Server, "adls.account-host", Location, "Another host or address for that account"),
    option(Server, "adls.tenant-id", Text, "The tenant of an Azure service principal"),
    option(Server, "adls.client-id", Text, "The id of that service principal"),
    option(Server, "use_machine_credentials", Boolean, "Use the cloud credentials of the machine that Postgres runs on. Superusers only"),
    option(Server, "executor", Text, "The ClickHouse server that runs large scans. Superusers only"),
    option(Server, "executor_collection", Text, "The named collection in ClickHouse that holds the store's address and keys"),
    option(Server, "executor_location", Location, "The `s3://` location that the collection's `url` stands for"),
    option(Server, "executor_cluster", Text, "The ClickHouse cluster that shares the reading"),
    option(Server, "executor_min_rows", Integer, "The fewest rows that are worth sending to the executor. The default is 500 million"),
    option(Mapping, "token", Secret, "A bearer token for the catalog"),
    option(Mapping, "credential", Secret, "An OAuth2 client, as `id:secret`"),
    option(Mapping, "header.*", Secret, "A header to send to the catalog"),
    option(Mapping, "client.access-key-id", Secret, "An AWS key id, for signing catalog requests"),
    option(Mapping, "client.secret-access-key", Secret, "Its secret"),
    option(Mapping, "client.session-token", Secret, "Its session token"),
    option(Mapping, "s3.access-key-id", Secret, "An S3 key id. The `client.` and `s3.` keys stand in for each other"),
    option(Mapping, "s3.secret-access-key", Secret, "Its secret"),
    option(Mapping, "s3.session-token", Secret, "Its session token"),
    option(Mapping, "gcs.oauth2.token", Secret, "A bearer token for Google Cloud Storage"),
    option(Mapping, "gcs.service-account-key", Secret, "A Google service account's key, as JSON text"),
    option(Mapping, "adls.account-key", Secret, "The Azure storage account's key"),
    option(Mapping, "adls.sas-token", Secret, "An Azure shared access signature"),
    option(Mapping, "adls.client-secret", Secret, "The secret of the Azure service principal"),
    option(Table, "create_if_missing", Boolean, "Create the Iceberg table with the foreign table. The option is removed once it has been used"),
    option(Table, "format_version", Choice(&["2", "3"]), "The format version to create: `2` (the default) or `3`"),
    option(Table, "partition_by", Text, "The partitioning of a managed table, such as `day(ts), bucket(16, id)`"),
    option(Table, "sort_by", Text, "The sort order of a managed table, such as `id, ts DESC`"),
    option(Table, "snapshot_id", Integer, "Read this snapshot"),
    option(Table, "ref", Text, "Read this branch or tag"),
    option(Table, "metadata_location", Location, "Read this metadata file, with no catalog. Superusers only"),
    option(Table, "relocate_from", Location, "The start of the paths that the metadata file holds"),
    option(Table, "relocate_to", Location, "What to replace that with"),
];

#[rustfmt::skip]
const CLICKHOUSE: &[Known] = &[
    option(Server, "url", Url, "The address of the HTTP interface. Required"),
    option(Server, "ca_certificate", Text, "The certificate authorities to trust in place of the system's, as PEM text"),
    option(Mapping, "user", Text, "The ClickHouse user. The default is `default`"),
    option(Mapping, "password", Secret, "That user's password"),
    option(Table, "final", Boolean, "The default, `true`, shows rows as they are once their engine has merged them"),
];

#[rustfmt::skip]
const COMMON: &[Known] = &[
    option(Table, "schema_name", Text, "The namespace or database at the source. The default is the local schema's name"),
    option(Table, "table_name", Text, "The table's name at the source. The default is its local name"),
    option(Column, "column_name", Text, "The column's name at the source. The default is its local name"),
];
