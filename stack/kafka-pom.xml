<!-- The jars of an Apache Kafka broker, for kafka.py. -->
<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>toprank</groupId>
  <artifactId>kafka-broker</artifactId>
  <version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId>
      <artifactId>kafka_2.13</artifactId>
      <version>4.1.0</version>
    </dependency>
    <!-- Without an SLF4J binding the broker logs nothing, not even its errors. -->
    <dependency>
      <groupId>org.slf4j</groupId>
      <artifactId>slf4j-simple</artifactId>
      <version>1.7.36</version>
    </dependency>
  </dependencies>
</project>
